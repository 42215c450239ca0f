"""Fast, checked kernels and models for Boltzmann machines."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from fastrbm import ops
from fastrbm._backends.choice import backend
from fastrbm.flows.made import MADE
from fastrbm.io.alignments import Alignment, read_fasta, write_fasta
from fastrbm.models.categorical import CategoricalDBM, CategoricalRBM
from fastrbm.models.dbm import DBM, GaussianDBM
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.piaf import PIAF
from fastrbm.models.rbm import RBM, GaussianRBM
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.scaled import Scaled
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.models.spins import SpinDBM, SpinRBM
from fastrbm.partition.annealing import AISResult, AISWarning, ais
from fastrbm.partition.enumeration import exact_log_z
from fastrbm.partition.frames import FrameAISResult
from fastrbm.partition.trajectory import Trajectory, TrajectoryEstimate
from fastrbm.quality.report import SampleQuality, sample_quality
from fastrbm.quality.similarity import similarity_weights
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.mixing import autocorrelation_time, effective_sample_size
from fastrbm.sampling.tempering import ParallelTempering, TemperingWarning
from fastrbm.sampling.trajectory import TrajectoryTempering
from fastrbm.stack.stack import Stack
from fastrbm.storage.files import load, load_metadata, save
from fastrbm.training.adaptive import AdaptiveRate
from fastrbm.training.centring import EnhancedGradient
from fastrbm.training.history import History
from fastrbm.training.loop import fit
from fastrbm.training.loss import ContrastiveLoss
from fastrbm.training.phases import Phases
from fastrbm.training.pretraining import pretrain

__version__ = "0.1.0"

__all__ = [
    "DBM",
    "MADE",
    "PIAF",
    "RBM",
    "AISResult",
    "AISWarning",
    "AdaptiveRate",
    "Alignment",
    "BoltzmannMachine",
    "CategoricalDBM",
    "CategoricalRBM",
    "ContrastiveLoss",
    "EnhancedGradient",
    "FrameAISResult",
    "GaussianDBM",
    "GaussianRBM",
    "Gibbs",
    "History",
    "ParallelTempering",
    "Phases",
    "Recurrent",
    "SampleQuality",
    "Scaled",
    "SpikeSlabRBM",
    "SpinDBM",
    "SpinRBM",
    "Stack",
    "TemperingWarning",
    "Trajectory",
    "TrajectoryEstimate",
    "TrajectoryTempering",
    "ais",
    "autocorrelation_time",
    "backend",
    "effective_sample_size",
    "exact_log_z",
    "fit",
    "load",
    "load_metadata",
    "ops",
    "pretrain",
    "read_fasta",
    "sample_quality",
    "save",
    "similarity_weights",
    "write_fasta",
]


def __getattr__(name: str) -> _ModuleType:
    # These need optional libraries, so they load on first use.
    if name in ("plots", "sklearn"):
        return _importlib.import_module(f"fastrbm.{name}")
    raise AttributeError(f"module 'fastrbm' has no attribute {name!r}")
