"""cattn as vLLM's attention back end, which `--attention-backend CUSTOM` selects.

Every process of vLLM calls `register`, whatever back end it runs, so this module leaves the back
end itself to be imported when it is selected.
"""

from typing import Any

__all__ = ["register"]

_PATH = f"{__name__}.Backend"


def register() -> None:
    """Gives cattn the name CUSTOM, unless another plug-in has it. Installing cattn makes this an
    entry point, which vLLM calls itself."""
    try:
        from vllm.platforms import current_platform
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # a vLLM with another interface must still start, with its own back ends
        return
    if AttentionBackendEnum.CUSTOM.is_overridden():
        return
    register_backend(AttentionBackendEnum.CUSTOM, _PATH)
    if current_platform.is_cpu():
        _let_select_cattn(type(current_platform), AttentionBackendEnum.CUSTOM)


def _let_select_cattn(platform: Any, custom: Any) -> None:
    """vLLM's CPU platform ignores the selection, and checks no back end against the model. This
    makes it do both for cattn, as the CUDA platform does, and leaves any other choice to it."""
    select_own = platform.get_attn_backend_cls

    def select(selected_backend: Any, attn_selector_config: Any, **others: Any) -> Any:
        if selected_backend is not custom or custom.get_path() != _PATH:
            return select_own(selected_backend, attn_selector_config, **others)
        layer = attn_selector_config._asdict()
        if reasons := custom.get_class().validate_configuration(device_capability=None, **layer):
            raise ValueError(f"cattn cannot serve this configuration: {', '.join(reasons)}")
        return _PATH

    platform.get_attn_backend_cls = staticmethod(select)


def __getattr__(name: str) -> type:
    """vLLM wants another class for latent attention, but has one name for both. So `Backend` is the
    class for the model that is being built."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cattn.vllm._backends import backend_of_current_model

    return backend_of_current_model()
