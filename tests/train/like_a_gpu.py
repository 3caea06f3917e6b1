"""python like_a_gpu.py JOB_FILE...

Take the GPU's route through the torch engine on a CPU. As a script, it stands in for recording.py.
"""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from snaketune.train.engines import pytorch
from snaketune.train.model import attention, delta_net, latent_attention, swiglu


def masked_attention(q, k, v, cu_seqlens, _, longest, __, *, scale, window_size, **unused):
    """What the GPU's kernel computes, for a machine without one."""
    places = torch.arange(q.shape[0])
    sample = (places[:, None] >= cu_seqlens[None]).sum(dim=1)
    back = places[:, None] - places[None]
    mask = (sample[:, None] == sample[None]) & (back >= 0)
    if window_size[0] >= 0:
        mask &= back <= window_size[0]
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    output = scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


def as_on_a_gpu(set_attribute):
    set_attribute(attention, "varlen_attn", masked_attention)
    set_attribute(pytorch, "has_varlen_kernel", lambda *_: True)
    # The same graphs, without the minutes that a C++ compiler needs for them.
    set_attribute(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))


def as_on_hopper(set_attribute):
    """Our own kernels, in Triton's interpreter."""
    for module in (attention, delta_net, latent_attention, swiglu):
        set_attribute(module, "has_own_kernels", lambda x: x.numel() > 0)


if __name__ == "__main__":
    import recording

    as_on_a_gpu(setattr)
    as_on_hopper(setattr)
    recording.main()
