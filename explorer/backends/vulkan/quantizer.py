"""Vulkan's quantiser for `int8_dynamic`. `run.script()` holds this word for word."""

from executorch.backends.vulkan.quantizer import vulkan_quantizer


def dynamic_vulkan_quantizer() -> vulkan_quantizer.VulkanQuantizer:
    config = vulkan_quantizer.get_symmetric_quantization_config(is_dynamic=True)
    return vulkan_quantizer.VulkanQuantizer().set_global(config)
