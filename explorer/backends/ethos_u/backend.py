"""The `Backend` for Arm's Ethos-U NPUs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from explorer.backends import Backend, Call, Hooks, Option, Preprocessing, Record, WrongValue
from explorer.backends.ethos_u import targets

if TYPE_CHECKING:
    from explorer.backends import Listener

# The sizes of each family of NPU, and its systems in the `vela.ini` that comes with Vela.
_SIZES = {"55": (32, 64, 128, 256), "65": (256, 512), "85": (128, 256, 512, 1024, 2048)}
_SYSTEMS = {
    "55": ("Deep_Embedded", "High_End_Embedded"),
    "65": ("Embedded", "Mid_End", "High_End", "Client_Server"),
    "85": ("SYS_Flash_Low", "SYS_Flash_High", "SYS_DRAM_Low", "SYS_DRAM_Mid", "SYS_DRAM_High"),
}
_MODES = (
    "Sram_Only", "Shared_Sram", "Dedicated_Sram", "Dedicated_Sram_256KB", "Dedicated_Sram_384KB",
    "Dedicated_Sram_512KB",
)  # fmt: skip
_ACCELERATOR = "ethos-u55-128"
_OPTIONS = (
    Option(
        "accelerator",
        "choice",
        _ACCELERATOR,
        "The NPU, and its multiply-adds a cycle",
        tuple(f"ethos-u{family}-{size}" for family, sizes in _SIZES.items() for size in sizes),
    ),
    Option(
        "system_config",
        "choice",
        None,
        "The clock and the memories; by default, ExecuTorch's choice for the NPU",
        tuple(f"Ethos_U{family}_{name}" for family, names in _SYSTEMS.items() for name in names),
    ),
    Option(
        "memory_mode",
        "choice",
        None,
        "Where weights and feature maps are; by default, ExecuTorch's choice for the NPU",
        _MODES,
    ),
    Option("arena_cache_size", "int", None, "The bytes of SRAM that feature maps may take"),
)


class EthosU(Backend):
    """ExecuTorch's Ethos-U backend: a partition goes to TOSA, and Vela compiles that."""

    title, colour, rank = "Ethos-U", "#7a68b3", 24
    backend_id = "EthosUBackend"
    partitioner_class = "executorch.backends.arm.ethosu.partitioner.EthosUPartitioner"
    packages = ("ethosu", "tosa_serializer", "tosa_reference_model")
    extra = "executorch-explorer[ethos-u]"
    tagging_options = ("accelerator",)
    exact_options = ("arena_cache_size",)
    hook_targets = targets.ALL
    can_keep_on_cpu = is_npu = quantizer_takes_partitioner = True
    quantizes_with_guards = False
    schemes = ("int8",)
    runs_only_on = "a board with that NPU, or Arm's model of one"

    def options(self) -> Sequence[Option]:
        return _OPTIONS

    def check_options(self, options: dict[str, Any]) -> None:
        accelerator = options.get("accelerator", _ACCELERATOR)
        family, system = accelerator[7:9], options.get("system_config")
        if system and not system.startswith(f"Ethos_U{family}_"):
            own = ", ".join(f"Ethos_U{family}_{name}" for name in _SYSTEMS[family])
            raise WrongValue(f"{system} is not a system for {accelerator}. Choose from: {own}.")
        has_no_dram = family == "55" or any(e in (system or "") for e in ("Flash", "_Embedded"))
        mode = options.get("memory_mode") or ("Dedicated_Sram" if family == "65" else "")
        if has_no_dram and mode.startswith("Dedicated_Sram"):
            raise WrongValue(
                f"{mode} keeps feature maps in DRAM, which {system or accelerator} does not have. "
                "Set memory_mode to Shared_Sram or Sram_Only."
            )

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.ethos_u.lowering import ethos_u_partitioner

        named = ("system_config", "memory_mode")
        given = {name: value for name, value in options.items() if name in named and value}
        if size := options.get("arena_cache_size"):
            given["extra_flags"] = [f"--arena-cache-size={size}"]
        accelerator = options.get("accelerator", _ACCELERATOR)
        return Call(ethos_u_partitioner, (accelerator,), given, pasted=True)

    def compile_config(self) -> Call:
        """Arm's own examples turn this check off, which its quantised graphs do not pass."""
        from executorch.exir import EdgeCompileConfig

        return Call(EdgeCompileConfig, (), {"_check_ir_validity": False})

    def quantizer(self, scheme: str) -> Call:
        from explorer.backends.ethos_u.lowering import ethos_u_quantizer

        return Call(ethos_u_quantizer, pasted=True)

    def listener(self, record: Record, name: str, partitioner: Any) -> "Listener":
        from explorer.backends.ethos_u.refusals import EthosUListener

        return EthosUListener(record, name, partitioner)

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.ethos_u import preprocess

        preprocess.watch(hooks, work)
