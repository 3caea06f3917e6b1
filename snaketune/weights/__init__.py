"""Reading, casting and merging checkpoints as streams, without loading a model.

`cast` and `merge` are the two operations. Each opens a `checkpoint`, works out every output weight
from `tensors` (and, for a merge, `lora` and `merging`), and hands them to `writing`.
"""
