"""The coordinator's side of the sums from which a pretrained backbone's head is fitted."""

from torch import Tensor

from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.sums import poll_readiness, request_sum
from fedtemper.deploy.protocol import FitHead, RunAgreement, TensorPayload, build_requests
from fedtemper.errors import FedtemperError
from fedtemper.federation.head.statistics import HeadQuery
from fedtemper.runs.directory import Run
from fedtemper.workflows.experiment import Experiment
from fedtemper.workflows.head_fitting import HeadStage

_TOPIC = "Fitting the head"


def fit_head_at_sites(
    run: Run, experiment: Experiment, agreements: dict[str, RunAgreement], dispatcher: RequestDispatcher
) -> Experiment:
    """Fit the head on the images of all invited sites, and return the experiment that starts from it."""
    stage, encoding = (
        HeadStage(experiment, dispatcher.progress),
        next(iter(agreements.values())).head_encoding,
    )

    # A site answers each sum for one group only, so the group is fixed after the slow feature extraction.
    requests = build_requests(FitHead, agreements, dispatcher.select_invited(agreements), form="ready")
    group = dispatcher.select_invited(poll_readiness(dispatcher, _TOPIC, requests, WaitPolicy()))
    form = "masked" if experiment.spec.schedule.secure_sum else "plain"

    def sum_statistic(query: HeadQuery) -> Tensor:
        requests = build_requests(
            FitHead,
            agreements,
            group,
            TensorPayload(query.tensors),
            form=form,
            group=group,
            round=query.index,
        )
        lengths = (stage.layout.get_sum_length(query.statistic), 0)
        if not (group and (total := request_sum(dispatcher, _TOPIC, requests, lengths, WaitPolicy()))):
            raise FedtemperError(
                "The head needs the same sites in all of its sums. Fix the sites that are named above and "
                "serve again, or start a new run without them."
            )
        return encoding.decode(total)

    return stage.fit_head(run, sum_statistic)
