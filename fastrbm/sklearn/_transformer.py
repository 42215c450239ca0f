"""The estimator."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

import fastrbm
from fastrbm import _data
from fastrbm._arguments import amount, count
from fastrbm._ranks import ALONE
from fastrbm.models.rbm import RestrictedModel
from fastrbm.sklearn import _migration, _models, _rows
from fastrbm.sklearn._recent import MOST_ROWS, Recent
from fastrbm.training import batches, memory, networks, rates
from fastrbm.training.stream import Stream

# Fewer rows say too little of the columns' scales, so a stream starts again until it has them.
_STARTING_ROWS = 64

# The model's memory of its modes is renewed after this many rows. If the recent rows show
# clusters, this share of them is enough.
_UNSEEN_ROWS, _UNSEEN_SHARE = 512, 1 / 8

_MOST_ENUMERATED = 20

# Without n_iter: the length of a typical run, and the epochs that start a deep machine's stream.
_SEARCH_STEPS, _PRETRAINING_EPOCHS = 1000, 10


def _is_restricted(estimator: "RBMTransformer") -> bool:
    return bool(np.size(estimator.n_components) == 1)


class RBMTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A Boltzmann machine's features and likelihood. It can take the place of ``BernoulliRBM``.

    Args:
        n_components: The hidden units. Several sizes give a deep machine, whose top layer has the
            features.
        visible: "bernoulli", "gaussian" or "spike-slab". "auto" is Bernoulli if every value lies in
            [0, 1] and there is no flow, and otherwise Gaussian.
        hidden_units: As for `fastrbm.RBM`. Gaussian visibles take only "bernoulli" and "spin".
        flow: The hidden layers' sizes of a `PIAF` in front of the machine.
        learning_rate: A ceiling. Adam's rate is set from the model and the length of the run, so
            one that was chosen for the SGD of ``BernoulliRBM`` does no harm.
        batch_size: By default a 32nd of the rows, but from 16 to 128.
        n_iter: The epochs of `fit`. With None, it chooses them and the weight decay.
        verbose: Whether `fit` shows a progress bar.
        fit_options: Further arguments of `fastrbm.fit`. `partial_fit` does not use them.
        ais_options: Arguments of `fastrbm.ais`, for the score of a model too large to enumerate.

    Attributes:
        model_: A `Scaled` model with the columns' names, whose ``base`` is the machine or flow.
        visible_: The kind of visibles that it has.
        history_: That of `fit`.

    Example:
        >>> rows = np.eye(6).repeat(10, axis=0)
        >>> transformer = RBMTransformer(4, n_iter=2, random_state=0).fit(rows)
        >>> transformer.visible_, transformer.transform(rows).shape
        ('bernoulli', (60, 4))
    """

    _recent: Recent
    _stream: Stream | None

    def __init__(
        self,
        n_components: int | Sequence[int] = 256,
        *,
        visible: str = "auto",
        hidden_units: str = "bernoulli",
        flow: int | Sequence[int] | None = None,
        learning_rate: float = 0.1,
        batch_size: int | None = None,
        n_iter: int | None = 10,
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        device: torch.device | str = "cpu",
        fit_options: Mapping[str, Any] | None = None,
        ais_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.n_components = n_components
        self.visible = visible
        self.hidden_units = hidden_units
        self.flow = flow
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.verbose = verbose
        self.random_state = random_state
        self.device = device
        self.fit_options = fit_options
        self.ais_options = ais_options

    @torch.inference_mode(False)
    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new model. If that fails, any earlier one stays."""
        rows, design, seed = self._first_rows(X)
        model, generator = design.build(rows, seed), torch.Generator().manual_seed(seed)
        epochs, machine = self._epochs(None), model.base.machine
        options: dict[str, Any] = {"epochs": epochs, "batch_size": self.batch_size}
        if self._ceiling() < rates.run_peak(machine, (epochs or 0) * self._n_batches(rows)):
            # One rate has to serve all the runs of a search, so it must suit the long ones.
            longest = rates.run_peak(machine, _SEARCH_STEPS if epochs is None else 0)
            options["learning_rate"] = min(self._ceiling(), longest)
        if design.flow:
            suitable = networks.default_peak(max(model.n_visible, *design.flow))
            options["network_rate"] = min(suitable, self._ceiling())
        options |= {"progress": bool(self.verbose), **(self.fit_options or {})}
        history = fastrbm.fit(model, rows, generator=generator, distributed=False, **options)
        picks = np.random.default_rng(seed).permutation(rows.shape[0])[:MOST_ROWS]
        recent = Recent(torch.from_numpy(_rows.dense(rows[picks])), len(picks))
        recent = recent.resampled(model, seed)
        validate_data(self, X, skip_check_array=True)
        self._adopt(model, design, seed, generator, recent)
        self.history_, self._age = history, len(history.loss) * self._n_batches(rows)
        return self

    @torch.inference_mode(False)
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Pass once over these rows, with the chains and the optimiser of the calls before."""
        if self.__sklearn_is_fitted__():
            rows = _rows.checked(self._validated(X), binary=self.model_.base.binary)
            design, seed, generator, kept = self._design, self._seed, self._generator, self._recent
        else:
            rows, design, seed = self._first_rows(X)
            generator, kept = torch.Generator().manual_seed(seed), None
        ceiling, n_batches = self._ceiling(), self._n_batches(rows)
        order = torch.randperm(rows.shape[0], generator=generator, device="cpu").numpy()
        new = torch.from_numpy(_rows.dense(rows[order[:MOST_ROWS]]))
        recent = Recent.of(new) if kept is None else kept.extended(new)
        if kept is None or self._is_starting():
            model = design.build(recent.rows.numpy(), seed)
            options: dict[str, Any] = {"epochs": 0, "progress": False, "distributed": False}
            if len(design.hidden) > 1 and len(recent.rows) >= _STARTING_ROWS:
                # Without this, the upper layers would stay unused.
                options["pretrain_epochs"] = self._epochs(_PRETRAINING_EPOCHS)
            fastrbm.fit(model, recent.rows, generator=generator, **options)
            if kept is None:
                validate_data(self, X, skip_check_array=True)
            self._adopt(model, design, seed, generator, recent)
        stream = self._stream or Stream(self.model_, generator, self._age, recent.rows)
        # After a failure, the chains and the optimiser start again.
        self._stream, self._age = None, stream.age + stream.steps
        parts = (torch.from_numpy(_rows.dense(rows[x])) for x in np.array_split(order, n_batches))
        stream.learn((recent.filled(x, generator) for x in parts), ceiling)
        # Fewer rows would tell the shares worse than the model of `fit` does.
        if 2 * recent.n_streamed >= len(recent.rows):
            stream.balance(recent.rows[-recent.n_streamed :])
        due = _UNSEEN_SHARE * len(recent.rows) if stream.clustered else _UNSEEN_ROWS
        if recent.n_unseen >= due:
            memory.remember(self.model_.base, self.model_.encode(recent.rows), ALONE)
            recent = recent._replace(n_unseen=0)
        self._stream, self._recent = stream, recent
        return self

    def transform(self, X: Any) -> NDArray[Any]:
        """Return the features: ``E[h | v]``, or ``E[s h | v]`` of spikes and slabs."""
        rows = _rows.checked(self._validated(X), binary=False)
        features = self._each(rows, lambda model, piece: model(piece))
        return features.astype(np.float32) if rows.dtype == np.float32 else features

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        """Return each row's log-likelihood in nats, or a deep machine's lower bound on it.

        The first call finds log Z: exactly in a small model, and otherwise by `fastrbm.ais`.
        """
        rows = _rows.checked(self._validated(X), binary=self.model_.base.binary)
        name, log_z = "elbo" if len(self._design.hidden) > 1 else "log_prob", self._log_z()
        return self._each(rows, lambda model, piece: getattr(model, name)(piece, log_z=log_z))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`, in nats per row."""
        return float(self.score_samples(X).mean())

    @available_if(_is_restricted)  # type: ignore[untyped-decorator]
    def gibbs(self, v: Any) -> NDArray[Any]:
        """Return the visibles one Gibbs sweep after ``v``, as booleans if they are binary."""
        if np.ndim(v) == 1:
            return cast(NDArray[Any], self.gibbs(np.asarray(v)[None])[0])
        rows = _rows.checked(self._validated(v), binary=self.model_.base.binary)
        after = self.model_.sample(rows.shape[0], steps=1, data=rows, generator=self._generator)
        return after.cpu().numpy().astype(bool if self.model_.base.binary else np.float64)

    @property
    def components_(self) -> NDArray[np.float64]:
        """Of an RBM, whose hidden units' input is ``X @ components_.T + intercept_hidden_``."""
        machine = self._restricted("components_")
        scale = machine.layers()[0].scale
        by = (1 if scale is None else scale) / self.model_.scale
        return _array(machine.weight.T * by)

    @property
    def intercept_hidden_(self) -> NDArray[np.float64]:
        """See `components_`."""
        bias = _array(self._restricted("intercept_hidden_").hidden_bias)
        return bias - self.components_ @ _array(self.model_.location)

    @property
    def intercept_visible_(self) -> NDArray[np.float64]:
        """An RBM's visible biases. Gaussian ones are the mean when no hidden unit is on."""
        return _array(self.model_.decode(self._restricted("intercept_visible_").visible_bias))

    def __getstate__(self) -> dict[str, Any]:
        """Pickles get shared, so they hold stand-ins for the recent rows."""
        state = dict(super().__getstate__())
        if self.__sklearn_is_fitted__():
            seed = self._seed + self._age + (self._stream.steps if self._stream else 0)
            if self._is_starting():
                state["_recent"] = self._recent.summarised(self.model_.base.binary, seed)
            else:
                state["_recent"] = self._recent.resampled(self.model_, seed)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migration.upgraded(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _is_starting(self) -> bool:
        return len(self._recent.rows) < _STARTING_ROWS and not hasattr(self, "history_")

    def _restricted(self, name: str) -> RestrictedModel:
        check_is_fitted(self)
        if not isinstance(base := self.model_.base, RestrictedModel):
            raise AttributeError(f"A {type(base).__name__} has no {name}. See model_.base.")
        return base

    def _epochs(self, default: int | None) -> int | None:
        return default if self.n_iter is None else count("n_iter", self.n_iter, least=0)

    def _ceiling(self) -> float:
        return amount("learning_rate", self.learning_rate)

    def _n_batches(self, rows: Any) -> int:
        n_rows, size = rows.shape[0], self.batch_size
        size = batches.default_size(n_rows) if size is None else count("batch_size", size)
        return math.ceil(int(n_rows) / size)

    def _first_rows(self, X: Any) -> tuple[Any, _models.Design, int]:
        rows = check_array(X, estimator=self, input_name="X", **_rows.ACCEPTED)
        design = _models.Design.of(
            self.n_components, self.visible, self.hidden_units, self.flow, self.device, rows
        )
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        return _rows.checked(rows, binary=design.visible == "bernoulli"), design, seed

    def _validated(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_rows.ACCEPTED)

    def _adopt(
        self,
        model: fastrbm.Scaled,
        design: _models.Design,
        seed: int,
        generator: torch.Generator,
        recent: Recent,
    ) -> None:
        names = tuple(getattr(self, "feature_names_in_", ()))
        model.columns = tuple(map(str, names)) if len(set(names)) == model.n_visible else None
        self.model_, self.visible_, self._n_features_out = model, design.visible, design.hidden[-1]
        self._design, self._seed, self._generator, self._recent = design, seed, generator, recent
        self._stream, self._age = None, 0
        self._known_log_z: dict[tuple[int, str], float] = {}

    @torch.no_grad()
    def _each(self, rows: Any, method: Callable[[Any, Tensor], Tensor]) -> NDArray[np.float64]:
        # In float32, a row's result would depend on its batch in the seventh digit.
        model = copy.deepcopy(self.model_).double()
        pieces = (torch.from_numpy(piece) for piece in _rows.pieces(rows))
        return np.concatenate([_array(method(model, piece)) for piece in pieces])

    def _log_z(self) -> float:
        """Return the same value for as long as the model and the options stay the same."""
        options = dict(self.ais_options or {})
        key = _data.checksum(self.model_.parameters()), repr(options)
        if key not in self._known_log_z:
            if self.model_.view().n_enumerated <= _MOST_ENUMERATED:
                log_z = fastrbm.exact_log_z(self.model_)
            else:
                generator = torch.Generator().manual_seed(self._seed)
                options = {"generator": generator, **options}
                log_z = fastrbm.ais(self.model_, distributed=False, **options).log_z
            self._known_log_z.clear()
            self._known_log_z[key] = log_z
        return self._known_log_z[key]


def _array(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()
