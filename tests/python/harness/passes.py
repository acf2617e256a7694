"""Both passes through the C interface, with one message for all that is wrong."""

from harness.accuracy import check, check_gradients, expect_same_bits, gathering, naming
from harness.c_call import BackwardCall, Call
from harness.layouts import LAYOUTS, lay_out
from harness.reference import Reference


def run_passes(case, inputs=None, layout=LAYOUTS["dense"]):
    """(out, lse) and the gradients, unjudged."""
    inputs = inputs or case.inputs()
    with naming(case):
        results = Call(case, inputs).results()
        return results, BackwardCall(case, [*inputs, *results, *case.upstream()], layout).results()


def train(case, inputs=None, upstream=None, layout=LAYOUTS["dense"]):
    """The gradients that the C calls give with the remainders, as under autograd."""
    inputs = inputs or case.inputs()
    with naming(case):
        *results, remainders = Call(case, inputs, layout, for_training=True).results()
        remainders = {name: lay_out(x, layout) for name, x in remainders.items()}
        tensors = [*inputs, *results, *(upstream or case.upstream())]
        return BackwardCall(case, tensors, layout, remainders).results()


def check_true_gradients(case, gradients, inputs=None, upstream=None):
    """Beside those of the exact output, where other checks take cattn's own as given."""
    inputs = inputs or case.inputs()
    reference = Reference(case, *inputs)
    tensors = [*inputs, reference.out, reference.lse, *(upstream or case.upstream())]
    return check_gradients(case, tensors, gradients)


def expect_same_passes(case, passes, wanted):
    with naming(case), gathering() as attempt:
        for got, other in zip(passes, wanted, strict=True):
            with attempt():
                expect_same_bits(got, other)


def check_forward(case, inputs=None):
    inputs = inputs or case.inputs()
    with naming(case):
        call = Call(case, inputs)
    with naming(f"the forward pass of {call.kernel}"):
        with naming(case):
            results = call.results()
        return check(case, inputs, results)


def check_backward(case, inputs, results=None):
    """Without cattn's out and LSE, it takes the reference's."""
    if results is None:
        reference = Reference(case, *inputs)
        results = reference.out.to(case.dtype), reference.lse.float()
    tensors = [*inputs, *results, *case.upstream()]
    with naming(case):
        call = BackwardCall(case, tensors)
    with naming(f"the backward pass of {call.kernel}"):
        with naming(case):
            gradients = call.results()
        return check_gradients(case, tensors, gradients)


def check_passes(case, inputs=None):
    """Returns (out, lse) and the gradients. A wrong forward pass does not hide the backward."""
    inputs, results = inputs or case.inputs(), None
    with gathering() as attempt:
        with attempt():
            results = check_forward(case, inputs)
        with attempt():
            gradients = check_backward(case, inputs, results)
    return results, gradients
