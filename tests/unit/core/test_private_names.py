"""Each private name of torch and Lightning that `core` uses still does what it is used for."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn

from voxlens.core import torch_private
from voxlens.core.lightning_private import get_validation_loader_factory


@pytest.mark.skipif(not torch_private.ONEDNN, reason="this CPU doesn't use oneDNN")
def test_the_onednn_product_is_a_linear_layer():
    x, layer = torch.randn(5, 3), nn.Linear(3, 4).requires_grad_(False)
    output = torch_private.apply_onednn_linear(x, layer.weight, layer.bias, "tanh")
    torch.testing.assert_close(output, layer(x).tanh())
    assert torch_private.has_onednn_bfloat16() or not torch_private.has_native_bfloat16()


def test_only_fused_optimizers_unscale_their_gradients():
    adams = (torch.optim.Adam(nn.Linear(1, 1).parameters(), fused=fused) for fused in (True, False))
    assert list(map(torch_private.has_fused_unscaling, adams)) == [True, False]


def test_hooks_are_seen_while_they_are_there():
    layer = nn.Linear(1, 1)
    for register in (layer.register_forward_pre_hook, nn.modules.module.register_module_forward_hook):
        with register(print):
            assert torch_private.has_hooks(layer)
    assert not torch_private.has_hooks(layer)


def test_the_validation_loader_is_found_before_training(tmp_path):
    class Finder(pl.Callback):
        def on_train_start(self, trainer, model):
            self.loader = get_validation_loader_factory(trainer)()

    model, finder = BoringModel(), Finder()
    loader = model.val_dataloader()
    trainer = pl.Trainer(callbacks=finder, fast_dev_run=True, accelerator="cpu", default_root_dir=tmp_path)
    trainer.fit(model, model.train_dataloader(), loader)
    assert finder.loader is loader
