"""Posterior probability maps: at each voxel, the probability that an effect exceeds a threshold."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

from bayesmodels.comparisons.files.writing import replacing, require_free
from bayesmodels.models.inputs import numbers, table
from bayesmodels.models.regression import autoregressive_glm, require_nonzero, require_order
from bayesmodels.models.voxels import MAX_SWEEPS, Priors, fit_voxels, gather
from bayesmodels.samplers.base import Array, Finite, Share, Whole, checked, require_among, warn
from bayesmodels.samplers.base.result import Parts, Result
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.figures.style import Place, finished, panel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SFORM = ("sform_code", "srow_x", "srow_y", "srow_z")
QFORM = ("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
SPACE = (*SFORM, *QFORM, "pixdim", "xyzt_units")  # what a NIfTI header says of where the voxels lie
MIN_VOXELS = 10  # with fewer, a prior's variance is uncertain by half of itself
MAPS = ("probability", "effect", "effect_sd", "weights", "autoregression", "noise_sd")


@dataclass(frozen=True, kw_only=True, repr=False)
class ProbabilityMap(Result):
    """Images of the posterior, which are NaN outside ``mask``.

    Attributes
    ----------
    probability
        That the contrast of the weights exceeds ``threshold``.
    effect, effect_sd
        The contrast's posterior mean and SD.
    weights, autoregression, noise_sd
        Posterior estimates, with regressors or lags on a last axis.
    priors
        As estimated across the voxels.
    """

    probability: Array
    effect: Array
    effect_sd: Array
    weights: Array
    autoregression: Array
    noise_sd: Array
    mask: Array
    design: pd.DataFrame
    contrast: Array
    threshold: float
    priors: Priors
    affine: Array
    space: dict[str, Array] = field(default_factory=dict)
    """The fields of the scans' NIfTI header that place them in space."""
    warnings: tuple[str, ...] = ()
    series: Array | None = field(default=None, metadata={"saved": False})

    def model(self, *voxel: int) -> pm.Model:
        """The model of the voxel at these indices, under the estimated priors, with its contrast as ``effect``.

        Parameters
        ----------
        *voxel
            An index along each axis of space.

        Returns
        -------
        pm.Model
            An :func:`autoregressive_glm`.
        """
        if self.series is None:
            raise ValueError("A saved map does not keep the scans. Call probability_map again.")
        if len(voxel) != self.mask.ndim or not self.mask[voxel]:
            raise ValueError(f"{voxel} is not a voxel inside the mask, whose shape is {self.mask.shape}.")
        y = self.series[self.mask.cumsum().reshape(self.mask.shape)[voxel] - 1]
        with autoregressive_glm(y, self.design, order=self.autoregression.shape[-1], **vars(self.priors)) as model:
            pm.Deterministic("effect", model["weights"] @ self.contrast)
        return model

    @checked
    def to_nifti(self, path: str | os.PathLike[str], name: str = "probability", *, overwrite: bool = False) -> None:
        """Write one of the images, in the space of the scans.

        Parameters
        ----------
        path
            It ends in ``.nii`` or ``.nii.gz``.
        name
            The attribute to write, such as ``"effect"``.
        overwrite
            Replace a file that exists.
        """
        import nibabel

        require_among(name, MAPS, "map")
        path = Path(path)
        if not path.name.endswith((".nii", ".nii.gz")):
            raise ValueError(f"{path} must end in .nii or .nii.gz.")
        require_free(path, overwrite)
        values = vars(self)[name].astype(np.float32)
        image = nibabel.Nifti1Image(values, None if self.space else self.affine)
        for entry, value in self.space.items():
            image.header[entry] = value
        # A fourth axis holds regressors or lags here, and not time.
        image.header["pixdim"][4:] = 1
        image.header.set_xyzt_units(image.header.get_xyzt_units()[0], None)
        with replacing(path) as draft:
            image.to_filename(draft)

    @checked
    def plot(self, level: Share = 0.95, *, section: Whole | None = None, ax: Place = None) -> Figure:
        """Colour the voxels where the effect is probable, over the effect in grey.

        Parameters
        ----------
        level
            The least probability that is coloured.
        section
            An index along a volume's last axis. By default, that with the most coloured voxels.
        ax
            Matplotlib axes to draw on. By default there is a new figure.

        Returns
        -------
        Figure
            The whole figure that was drawn on.
        """
        probability, effect = np.atleast_3d(self.probability), np.atleast_3d(self.effect)
        if section is not None and section >= effect.shape[-1]:
            raise ValueError(f"section must be from 0 to {effect.shape[-1] - 1}, not {section}.")
        ax = panel(ax, (6.4, 4.8))
        section = int((probability > level).sum((0, 1)).argmax()) if section is None else section
        ax.imshow(effect[..., section].T, cmap="gray", origin="lower")
        above = np.ma.masked_less(probability[..., section].T, level)
        colours = ax.imshow(above, cmap="autumn", vmin=level, vmax=1, origin="lower")
        ax.figure.colorbar(colours, ax=ax, label=f"P(effect > {self.threshold:g})")
        ax.set(xticks=[], yticks=[], title=f"Section {section}" if self.mask.ndim == 3 else "")
        return finished(ax, self.warnings)

    @property
    def table(self) -> pd.DataFrame:
        """Each regressor's part in the contrast, and the SD of its estimated prior."""
        return pd.DataFrame({"contrast": self.contrast, "prior sd": self.priors.weight_sigma}, self.design.columns)

    def _parts(self) -> Parts:
        count = f"at {(self.probability > 0.95).sum()} of {self.mask.sum()} voxels"
        return [f"P(effect > {self.threshold:g}) exceeds 0.95 {count}", self.table]


@checked
def probability_map(
    scans: Any, design: Any, contrast: Any, *, threshold: Finite = 0.0, mask: Any = None, order: Whole = 1
) -> ProbabilityMap:
    """Fit :func:`autoregressive_glm` at every voxel by variational Bayes, with priors estimated across voxels.

    Parameters
    ----------
    scans
        An array with time on its last axis, a NIfTI image, or the path of one.
    design
        A row for each scan and a column for each regressor. A constant is added unless the columns make one.
    contrast
        A regressor's name, a mapping from names to numbers, or a number for each regressor.
    threshold
        The size of effect that matters, in the units of the scans.
    mask
        The voxels to fit: an array, image or path. Voxels that never vary or that hold NaN are always left out.
    order
        The number of lags in the noise.

    Returns
    -------
    ProbabilityMap
        Images of the probability, the effect and the noise.

    References
    ----------
    Friston and Penny (2003). Posterior probability maps and SPMs. NeuroImage 19, 1240-1249.

    Penny, Kiebel and Friston (2003). Variational Bayesian inference for fMRI time series. NeuroImage 19, 727-741.
    """
    (scans, affine, space), doubts = _image(scans), list[str]()
    if not 2 <= scans.ndim <= 4 or scans.dtype.kind not in "iuf":
        raise ValueError(f"scans must be numbers, with 1 to 3 axes of space and then time, not of shape {scans.shape}.")
    design, contrast = _design(design, contrast, scans.shape[-1])
    require_order(order, len(design))
    inside = np.isfinite(scans).all(-1) & (scans.max(-1) > scans.min(-1))
    if mask is not None:
        mask, mask_affine, _ = _image(mask)
        if mask.shape != inside.shape:
            raise ValueError(f"The mask has shape {mask.shape}, but each scan has shape {inside.shape}.")
        if affine is not None and mask_affine is not None and not np.allclose(affine, mask_affine, atol=1e-3):
            raise ValueError("The mask lies in another space than the scans: their affines differ. Resample it.")
        if lost := ((mask > 0) & ~inside).sum():
            doubts.append(f"{lost} voxels of the mask never vary or hold NaN, and were left out.")
        inside &= mask > 0
    if inside.sum() < MIN_VOXELS:
        raise ValueError(f"{inside.sum()} voxels are too few to estimate priors from. Use autoregressive_glm on each.")
    series = scans[inside]
    with one_thread():
        groups, priors, has_settled = fit_voxels(series, design.to_numpy(), contrast, order)
    if not has_settled:
        doubts.append(f"The estimates did not settle in {MAX_SWEEPS} sweeps. Check for nearly collinear regressors.")

    def image(name: str) -> Array:
        values = gather(groups, name)
        filled = np.full(inside.shape + values.shape[1:], np.nan)
        filled[inside] = values
        return filled

    weights, effect_sd = image("weights"), np.sqrt(image("effect_variance"))
    warn(doubts)
    return ProbabilityMap(
        probability=special.ndtr((weights @ contrast - threshold) / effect_sd),
        effect=weights @ contrast,
        effect_sd=effect_sd,
        weights=weights,
        autoregression=image("autoregression"),
        noise_sd=image("precision") ** -0.5,
        mask=inside,
        design=design,
        contrast=contrast,
        threshold=threshold,
        priors=priors,
        affine=np.eye(4) if affine is None else affine,
        space=space,
        warnings=tuple(doubts),
        series=series,
    )


def _image(source: Any) -> tuple[Array, Array | None, dict[str, Array]]:
    """The values, the affine, and what a NIfTI header says of the space."""
    if isinstance(source, str | os.PathLike):
        import nibabel

        source = nibabel.load(source)
    header = getattr(source, "header", {})
    space = {name: np.array(header[name]) for name in SPACE} if hasattr(header, "get_sform") else {}
    return np.asarray(getattr(source, "dataobj", source)), getattr(source, "affine", None), space


def _design(design: Any, contrast: Any, scans: int) -> tuple[pd.DataFrame, Array]:
    x, names = table(design, "design", scans)
    contrast = {contrast: 1} if isinstance(contrast, str) else contrast
    if isinstance(contrast, Mapping | pd.Series):
        for name in dict(contrast):
            require_among(name, names, "regressor")
        contrast = [contrast.get(name, 0) for name in names]
    contrast = numbers(contrast, "contrast")
    if len(contrast) != len(names) or not contrast.any():
        raise ValueError(f"The contrast needs a number for each of the {len(names)} regressors, not all zero.")
    require_nonzero(x, names)
    unit = x / np.linalg.norm(x, axis=0)
    if (rank := np.linalg.matrix_rank(unit)) < len(names) or len(names) + 2 >= scans:
        raise ValueError(f"The design has {len(names)} regressors, rank {rank} and {scans} scans. Drop the redundant.")
    if not np.allclose(unit @ np.linalg.lstsq(unit, np.ones(scans))[0], 1):
        x, names, contrast = np.c_[x, np.ones(scans)], [*names, "(constant)"], np.r_[contrast, 0]
    return pd.DataFrame(x, columns=names), contrast
