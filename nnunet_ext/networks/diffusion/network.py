"""Both denoisers in one network, so that one run trains them into one checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nnunet_ext.networks.base import Geometry, Segmenter, Size, batch_voxels, memory_format, select_channels
from nnunet_ext.networks.diffusion import fusion
from nnunet_ext.networks.diffusion.denoiser import Denoiser
from nnunet_ext.networks.diffusion.sampler import sample, seeded_noise
from nnunet_ext.networks.diffusion.schedule import add_noise, noise_levels, sampling_path
from nnunet_ext.networks.recomputing import freeze_batch_statistics
from nnunet_ext.settings.diffusion import DiffusionArchitecture

# Lays one patch of noise (K, *patch) over each image of a batch, giving (B, K, *size).
Placement = Callable[[Tensor], Tensor]


class DiffusionSegmenter(Segmenter):
    """A multi-class denoiser on all sequences, and an ET denoiser on T1 and T1ce.

    Example:
        >>> paper = DiffusionArchitecture(et_channels=(0, 1), outputs=("WT", "TC", "ET"))
        >>> network = DiffusionSegmenter(4, Geometry.isotropic(dims=2, steps=3), paper).eval()
        >>> network(torch.zeros(1, 4, 32, 40)).shape
        torch.Size([1, 3, 32, 40])
    """

    def __init__(self, in_channels: int, geometry: Geometry, design: DiffusionArchitecture) -> None:
        if design.outputs is None or design.et_channels is None:
            raise ValueError("the design must name its outputs and et_channels")
        super().__init__(geometry, in_channels, len(design.outputs))
        self.design, self.outputs, self.et_channels = design, design.outputs, list(design.et_channels)
        self.levels = noise_levels(design.noise_levels)
        self.level_table = nn.Buffer(torch.tensor(self.levels), persistent=False)
        self.classes = Denoiser(in_channels, self.out_channels, geometry, design.widths, design.blocks)
        self.et = Denoiser(
            len(self.et_channels), 1, geometry, design.et_widths or design.widths, design.blocks
        )
        self.to(memory_format=memory_format(geometry.dims))

    def forward(self, image: Tensor, mask: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Samples logits (B, K, *size) from pure noise.

        In training mode, given the true `mask` of that shape in {0, 1}, it returns instead what each
        denoiser makes of it at one random noise level: logits (B, K, *size) and (B, 1, *size).
        """
        image = self.prepare(image)
        if not self.training:
            # Seeded generators do not compile. A decorator would load the compiler for everyone.
            compiling = torch.compiler.is_compiling()
            return (torch.compiler.disable(self._segment) if compiling else self._segment)(image)
        if mask is None:
            raise ValueError("training needs the mask; call eval() to sample")
        et = self.outputs.index("ET")
        return (
            self._denoise_once(self.classes, image, mask),
            self._denoise_once(self.et, select_channels(image, self.et_channels), mask[:, et : et + 1]),
        )

    @contextmanager
    def taking(self, et_samples: int) -> Iterator[None]:
        stored, self.design = self.design, self.design.model_copy(update={"et_samples": et_samples})
        try:
            yield
        finally:
            self.design = stored

    def training_pass(self, image: Tensor) -> object:
        return self(image, image.new_zeros(len(image), self.out_channels, *image.shape[2:]))

    def _denoise_once(self, denoiser: Denoiser, image: Tensor, mask: Tensor) -> Tensor:
        features = denoiser.encode(image)
        x_0 = 2 * mask.to(image.dtype) - 1
        if self.design.recycling:
            # Fu et al., 2023: noise the model's own first guess, which is all that it will have in sampling.
            with torch.no_grad(), freeze_batch_statistics(denoiser):
                noisiest = x_0.new_full((1,), self.levels[-1].timestep)
                x_0 = self._clean(denoiser(torch.randn_like(x_0), noisiest, features))
        drawn = self.level_table[torch.randint(len(self.levels), (len(x_0),), device=x_0.device)]
        timesteps, alpha_bar = drawn[:, 0], drawn[:, 1].view(-1, *[1] * (x_0.ndim - 1))
        return denoiser(add_noise(x_0, alpha_bar, torch.randn_like(x_0)), timesteps, features)

    def _clean(self, logits: Tensor) -> Tensor:
        """The mask in [-1, 1] that logits stand for, never in half precision."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        exclusive = logits.shape[1] > 1 and not fusion.has_regions(self.outputs)
        return 2 * (logits.softmax(1) if exclusive else logits.sigmoid()) - 1

    def _segment(self, image: Tensor) -> Tensor:
        def place(noise: Tensor) -> Tensor:
            return noise.expand(len(image), *noise.shape)

        size, design = tuple(image.shape[2:]), self.design
        logits = self.sample_classes(image, size, place, design.steps).to(image.dtype).movedim(1, 0)
        et_mean = self.sample_et(image, size, place)[:, 0] if design.refine else None
        return fusion.fuse(logits, self.outputs, et_mean, design.et_weight).movedim(0, 1)

    def sample_classes(self, image: Tensor, patch: Size, place: Placement, steps: int) -> Tensor:
        """One sample's logits (B, K, *size)."""
        return self._sample(self.classes, self.classes.encode(image), [0], patch, place, steps)

    def sample_et(self, image: Tensor, patch: Size, place: Placement) -> Tensor:
        """The mean and mean square (B, 2, *size) of the samples' ET probability, as many at a time as fit."""
        features = self.et.encode(select_channels(image, self.et_channels))
        total = image.new_zeros(len(image), 2, *image.shape[2:])
        samples = range(1, self.design.et_samples + 1)
        together = max(1, batch_voxels(image.device) // image[:, 0].numel())
        for start in range(0, len(samples), together):
            group = samples[start : start + together]
            repeated = features if len(group) == 1 else [torch.cat([f] * len(group)) for f in features]
            logits = self._sample(self.et, repeated, group, patch, place, self.design.steps)
            p = logits.to(total.dtype).sigmoid()
            total += torch.cat([p, p**2], dim=1).unflatten(0, (len(group), -1)).sum(0)
        return total / len(samples)

    def _sample(
        self,
        denoiser: Denoiser,
        features: list[Tensor],
        samples: Sequence[int],
        patch: Size,
        place: Placement,
        steps: int,
    ) -> Tensor:
        weight = denoiser.image_entry.get_parameter("weight")
        shape = (denoiser.mask_channels, *patch)

        def noise(step: int) -> Tensor:
            keys = ((self.design.noise_seed, number, step) for number in samples)
            return torch.cat([place(seeded_noise(key, shape, weight.device)) for key in keys]).to(
                weight.dtype
            )

        def denoise(x_t: Tensor, timestep: int) -> Tensor:
            return denoiser(x_t, x_t.new_full((1,), timestep), features)

        return sample(denoise, self._clean, sampling_path(self.levels, steps), noise)
