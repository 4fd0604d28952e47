"""The ops that Gemma adds, on any back end."""

import torch

from creche.kernels.reference import ReferenceOps


def check_gemma_ops(ops, tolerance):
    """They match the reference, and a line has the same bits alone."""

    def run(ops, x):
        gated = ops.empty((len(x), 45), ops.operand_dtype)
        ops.gated_linear(gated, ops.place(x).to(ops.operand_dtype), ops.pack_gated(gate, up), "gelu_tanh")
        stream, capped = ops.place(x.flip(1)), ops.place(x * 9)
        ops.add_rms_norm(stream, ops.place(x), ops.place(weight), 1e-5)
        ops.soft_cap(capped, 7.0)
        return torch.cat([gated.float(), stream, capped], dim=1).cpu()

    torch.manual_seed(0)
    x, weight = torch.randn(9, 77).to(ops.operand_dtype).float(), torch.randn(77)
    gate, up = (torch.randn(2, 45, 77) / 8).to(ops.operand_dtype)
    together = run(ops, x)
    torch.testing.assert_close(together, run(ReferenceOps(), x), atol=tolerance, rtol=tolerance)
    assert torch.equal(run(ops, x[4:5]), together[4:5])
