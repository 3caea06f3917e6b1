"""Adding an update to one weight, and rounding the sum to bf16 or fp8."""
