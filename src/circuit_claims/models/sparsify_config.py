"""Reads the cfg.json that sparsify saves with a dictionary."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.models.coding import Coding
from circuit_claims.models.layouts import Key
from circuit_claims.models.saved import MODULE, Saved, module_hooks


class SparsifyConfig(BaseModel):
    d_in: PositiveInt
    activation: Literal["topk", "groupmax"] = "topk"
    expansion_factor: PositiveInt = 32
    num_latents: NonNegativeInt = 0
    k: PositiveInt
    signed: bool = False
    skip_connection: bool = False
    transcode: bool | None = None

    def saved(self, hookpoint: str, run_transcodes: bool, checkpoint: Checkpoint) -> Saved:
        """Only the folder's name gives the hookpoint. `run_transcodes` is what the run's config.json says."""
        if self.signed:
            raise ValueError("`signed` TopK is not supported")
        if self.transcode is None and (run_transcodes or self.skip_connection):
            raise ValueError(
                "an early sparsify transcoder, with no `transcode` in its cfg.json, is not supported: "
                "sparsify itself now loads it as an SAE"
            )
        if not MODULE.fullmatch(hookpoint):
            raise ValueError(
                f"sparsify names a dictionary's folder after its hookpoint, and {hookpoint!r} is no layer's: "
                f"name it like {checkpoint.architecture.blocks}.3 or {checkpoint.architecture.blocks}.3.mlp"
            )
        width, size = self.d_in, self.num_latents or self.d_in * self.expansion_factor
        if self.activation == "groupmax" and size % self.k:
            raise ValueError(f"GroupMax cannot split {size} features into k = {self.k} groups")
        shapes: dict[str, tuple[int, ...]] = {
            "encoder.weight": (size, width),
            "encoder.bias": (size,),
            "W_dec": (size, width),
            "b_dec": (width,),
        }
        if self.skip_connection:
            shapes["W_skip"] = (width, width)
        coding = Coding(
            autoencoder=not self.transcode,
            subtracts_b_dec=not self.transcode,
            k=self.k,
            grouped=self.activation == "groupmax",
            rectified=True,
        )
        hooks = module_hooks(hookpoint, bool(self.transcode), checkpoint)
        keys = {"W_enc": Key("encoder.weight"), "b_enc": Key("encoder.bias")}
        return Saved(hooks, coding, width, size, "sae.safetensors", shapes, keys)
