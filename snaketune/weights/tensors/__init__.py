"""Single tensors on disk: the safetensors format, narrow floats and fp8 scales."""
