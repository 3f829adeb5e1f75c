import torch

from anchordlm.training.muon import orthogonalise


def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values():
    for shape in [(8, 24), (24, 8)]:
        matrix = 50 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        core = left.T @ orthogonalise(matrix) @ right.T
        torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
        assert 0.6 < core.diag().min() <= core.diag().max() < 1.25
