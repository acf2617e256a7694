import functools

import pytest
import torch

import cattn

pytest.register_assert_rewrite("harness")

from harness import SWEEP  # noqa: E402
from harness.faults import FaultGuard  # noqa: E402
from harness.kernels import ARCHITECTURE, DTYPES, WHY_NO_GPU  # noqa: E402
from harness.turns import out_of_turn  # noqa: E402

# Plain attention in fp32 is a yardstick, so its products must not be in TF32.
torch.set_float32_matmul_precision("highest")


@functools.cache
def why_no_gpu():
    if WHY_NO_GPU:
        return WHY_NO_GPU
    if int(ARCHITECTURE.removeprefix("sm_")) < 80:
        return f"the GPU is {ARCHITECTURE}"
    return None if torch.cuda.is_available() else "PyTorch sees no GPU"


def pytest_configure(config):
    config.pluginmanager.register(FaultGuard(config))


@pytest.hookimpl(tryfirst=True)  # so that -k and -m change nobody's turn
def pytest_collection_modifyitems(config, items):
    if SWEEP == 1 and not any("::" in str(argument) for argument in config.args):
        resting = set(out_of_turn(items))
        config.hook.pytest_deselected(items=list(resting))
        items[:] = [item for item in items if item not in resting]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(f"needs a GPU of sm_80 or later: {why_no_gpu()}")


def pytest_report_header():
    return [f"cattn {cattn.__version__} from {cattn.__path__[0]}", *map(str, cattn.devices())]


ON_GPU = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", ON_GPU("cuda")])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.float32), id="cpu-fp32"),
        pytest.param(("cpu", torch.bfloat16), id="cpu-bf16"),
        pytest.param(("cpu", torch.float16), id="cpu-fp16"),
        ON_GPU(("cuda", torch.float32), id="cuda-fp32"),
        ON_GPU(("cuda", torch.bfloat16), id="cuda-bf16"),
        ON_GPU(("cuda", torch.float16), id="cuda-fp16"),
    ],
)
def target(request):
    """Each device with each dtype, as the first two arguments of a Case."""
    return request.param


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.float32), id="cpu-fp32"),
        ON_GPU(("cuda", torch.float32), id="cuda-fp32"),
        ON_GPU(("cuda", torch.bfloat16), id="cuda-bf16"),
    ],
)
def one_target(request):
    """Fewer targets, for tests whose subject hardly depends on the dtype."""
    return request.param


@pytest.fixture(params=[ON_GPU(dtype, id=name) for name, dtype in DTYPES.items()])
def gpu_dtype(request):
    return request.param


@pytest.fixture
def change_library(monkeypatch):
    """Replaces fields of what the extension is told about PyTorch."""
    from cattn.torch import direct

    def change(**fields):
        monkeypatch.setattr(direct, "LIBRARY", direct.LIBRARY._replace(**fields))

    return change


@pytest.fixture(params=["exchange", "to_dlpack"])
def lending(request, change_library):
    """Each way of borrowing tensors: PyTorch has had the exchange API since 2.10."""
    from cattn.torch.direct import LIBRARY

    if request.param == "to_dlpack":
        change_library(exchange=None)
    elif LIBRARY.exchange is None:
        assert torch.__version__ < "2.10"
        pytest.skip("this PyTorch has no exchange API")


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Other processes share the GPU, and cannot use what this one keeps in its cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture
def spare():
    """Sets the spare multiprocessors for one test."""
    yield cattn.set_spare_multiprocessors
    cattn.set_spare_multiprocessors(0)


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()
