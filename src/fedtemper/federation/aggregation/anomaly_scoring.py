"""Anomaly scores for clients, from the moving average of their updates.

Under label skew an honest update is an outlier too, so distance alone says little. However, the model fits an
honest client, whose updates then become noise, while a malicious client must keep pushing in one direction.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedtemper.federation.aggregation.rules import clip_by_layer, get_honest_bound
from fedtemper.models.flat import ParameterSlice
from fedtemper.tensors import Tensors, normalize_covariance

_EMA_DECAY, _SHORT_EMA_DECAY = 0.9, 0.8
# How far a client may go beyond what some honest one shows, as logarithms of that ratio.
_STEADINESS_SLACK, _STRENGTH_SLACK, _UNWHITENED_SLACK, _LENGTH_SLACK = 0.05, 0.1, 0.15, 1.1
_MAX_OVERSHOOT = 4  # so that no single round decides
_STRICTNESS = 12  # beyond the slack, trust falls with this power of the ratio
_CLEAR_RESPONSE = 0.5  # of the median client; below it, all responses may be noise
_DAMPING = 0.03  # of the mean variance
_MAX_WHITENED_WIDTH = 600  # inputs; a wider layer is whitened by channels
# The only holder of a class pulls steadily too. With zero weight, the model would never fit it.
MIN_TRUST = 0.3
_MIN_SCALE = 1e-3  # of the longest update, in case half of them are zero
_TINY = 1e-20


@dataclass(frozen=True)
class ClientAnomalyScorer:
    """Tracks each client's updates over the rounds, and lowers the weight of anomalous ones.

    Attributes:
        slices: Where each parameter lies in an update.
        population: How many clients there are, sampled or not.
    """

    slices: list[ParameterSlice]
    population: int

    def score_updates(
        self, updates: Tensor, clients: list[int], parameters: Tensor, tolerate: int, state: Tensors
    ) -> tuple[Tensor, Tensor, Tensors]:
        """Clip and score the updates of one round.

        Args:
            updates: As rows.
            clients: Whose they are.
            parameters: The global ones, at which they were made.
            tolerate: How many of them may be bad.
            state: From the last round.

        Returns:
            The updates, clipped by layer; the trust in each, from 0 to 1, which is 1 for all but `tolerate`;
            and the new state.
        """
        clipped = clip_by_layer(
            updates, [parameter_slice.shape.numel() for parameter_slice in self.slices], tolerate
        )
        norms = clipped.norm(dim=1)
        scaled = clipped / norms.median().maximum(_MIN_SCALE * norms.max()).clamp(min=_TINY)
        past = self._create_initial_state(parameters) | state
        covariances = self._update_covariances(scaled, past)
        update_ema = scaled.lerp(past["pulls"][clients], _EMA_DECAY)
        lengths, ema_norms = self._compute_whitened_norms(scaled, update_ema, covariances)
        usual_lengths = past["lengths"][clients]
        usual_lengths = torch.where(usual_lengths > 0, lengths.lerp(usual_lengths, _EMA_DECAY), lengths)
        overshoots = _compute_log_excess(updates.norm(dim=1), tolerate).clamp(max=_MAX_OVERSHOOT)
        overshoots = overshoots.lerp(past["overshoots"][clients], _SHORT_EMA_DECAY)
        directions = F.normalize(scaled, dim=1)
        responses = _compute_curvature_scores(
            directions - past["directions"][clients], parameters - past["parameters"]
        )
        responses = responses.lerp(past["responses"][clients], _SHORT_EMA_DECAY)

        # Added noise hides a pull's steadiness but not its strength. Whitening hides a shift of classes.
        excesses = [
            _compute_log_excess(ema_norms / usual_lengths.clamp(min=_TINY), tolerate) - _STEADINESS_SLACK,
            _compute_log_excess(ema_norms, tolerate) - _STRENGTH_SLACK,
            _compute_log_excess(update_ema.norm(dim=1), tolerate) - _UNWHITENED_SLACK,
            overshoots - _LENGTH_SLACK,
        ]
        trust = _compute_trust(torch.stack(excesses).amax(0).clamp(min=0), responses, tolerate)

        of_these_clients = {
            "pulls": update_ema,
            "lengths": usual_lengths,
            "overshoots": overshoots,
            "directions": directions,
            "responses": responses,
            "rounds_distrusted": past["rounds_distrusted"][clients] + (trust <= MIN_TRUST),
        }
        index = torch.tensor(clients, device=updates.device)
        of_all = {name: past[name].index_copy(0, index, rows) for name, rows in of_these_clients.items()}
        return clipped, trust, of_all | covariances | {"parameters": parameters}

    def _create_initial_state(self, parameters: Tensor) -> Tensors:
        zero = parameters.new_zeros(())
        numbers, vectors = zero.expand(self.population), zero.expand(self.population, len(parameters))
        return {
            "pulls": vectors,
            "lengths": numbers,
            "overshoots": numbers,
            "directions": vectors,
            "responses": numbers + _CLEAR_RESPONSE,
            "rounds_distrusted": numbers,
            "parameters": parameters,
        }

    def _update_covariances(self, updates: Tensor, past: Tensors) -> Tensors:
        """Return the moving covariance between the inputs of each layer, which Muon divides out."""
        covariances = {}
        for parameter_slice in self.slices:
            samples, name = (
                _reshape_by_input(parameter_slice, updates).flatten(0, 1),
                f"covariance/{parameter_slice.name}",
            )
            previous = past.get(name, samples.new_zeros(()))
            covariances[name] = torch.addmm(previous, samples.T, samples, beta=_EMA_DECAY)
        return covariances

    def _compute_whitened_norms(
        self, updates: Tensor, update_ema: Tensor, covariances: Tensors
    ) -> tuple[Tensor, Tensor]:
        """Return the whitened norms of `updates` and of `update_ema`.

        Each layer counts equally, as under Muon.
        """
        both = torch.cat([updates, update_ema])
        layers, vectors = [], both.new_zeros(len(both))
        for parameter_slice in self.slices:
            squares = _compute_whitened_squares(
                _reshape_by_input(parameter_slice, both), covariances[f"covariance/{parameter_slice.name}"]
            )
            if len(parameter_slice.shape) > 1:
                layers.append(squares)
            else:
                vectors += squares
        squares = torch.stack([*layers, vectors])
        typical = squares[:, : len(updates)].median(1, keepdim=True).values.clamp(min=_TINY)
        lengths = (squares / typical).sum(0).sqrt()
        return lengths[: len(updates)], lengths[len(updates) :]


def _compute_trust(suspicion: Tensor, responses: Tensor, tolerate: int) -> Tensor:
    is_reversed = (responses < 0) & (responses.median() > _CLEAR_RESPONSE)
    ranks = suspicion.masked_fill(is_reversed, torch.inf).argsort(descending=True, stable=True).argsort()
    trust = (-_STRICTNESS * suspicion).exp().clamp(min=MIN_TRUST).masked_fill(is_reversed, 0)
    return torch.where(ranks < tolerate, trust, 1)


def _compute_log_excess(measures: Tensor, tolerate: int) -> Tensor:
    """Return the log ratio of each of `measures` to the largest one that must be honest."""
    measures = measures.clamp(min=_TINY)
    return (measures / get_honest_bound(measures, tolerate)).log()


def _reshape_by_input(parameter_slice: ParameterSlice, rows: Tensor) -> Tensor:
    """Return one parameter's columns of `rows`, with the axis to whiten last."""
    part = rows[:, parameter_slice.start : parameter_slice.start + parameter_slice.shape.numel()]
    channels = [parameter_slice.shape[1]] if parameter_slice.channels_last else []
    width = next(
        count for count in (parameter_slice.shape[1:].numel(), *channels, 1) if count <= _MAX_WHITENED_WIDTH
    )
    return part.reshape(len(rows), -1, width)


def _compute_whitened_squares(parts: Tensor, covariance: Tensor) -> Tensor:
    root = torch.linalg.cholesky(normalize_covariance(covariance, damping=_DAMPING))
    whitened = torch.linalg.solve_triangular(root.T, parts.flatten(0, 1), upper=True, left=False)
    return whitened.reshape(len(parts), -1).square().sum(1)


def _compute_curvature_scores(turns: Tensor, step: Tensor) -> Tensor:
    """Return how well each change of direction in `turns` follows `step`. A true gradient scores about 1."""
    cosines = F.normalize(turns, dim=1) @ F.normalize(step, dim=0)
    return (cosines / cosines.abs().median().clamp(min=_TINY)).clamp(-2, 2)
