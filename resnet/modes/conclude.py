"""After a run's last step: the checkpoint that later commands will use is scored, calibrated, judged and exported."""

import dataclasses

from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.evaluation import answering
from resnet.evaluation.confidence import Confidence
from resnet.evaluation.scoring import Scorer
from resnet.export import writing
from resnet.report.reporter import Reporter
from resnet.run.inputs import Inputs
from resnet.settings.params import FROM_PYTHON
from resnet.settings.resolution import Settings
from resnet.startup.job import Job, Outcome
from resnet.tasks.scored import Scored
from resnet.trained.origin import Origin


def _in_mode(settings: Settings, mode: str) -> Settings:
    return dataclasses.replace(settings, params=dataclasses.replace(settings.params, mode=mode))


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """`latest` is this command's last evaluation, and `phase` the one that training ended in."""

    settings: Settings
    inputs: Inputs
    reporter: Reporter
    job: Job
    latest: Scored | None
    phase: int

    def _scores(self, settings: Settings, origin: Origin) -> Scored:
        """Leaves those weights in the model."""
        origin.load_into(self.inputs.estimator, settings.params)
        if self.latest is not None and self.latest.step == origin.step and settings.params.learnt.temperature == 1:
            return self.latest
        input_fn = self.inputs.evaluation(self.job.features is not None, self.phase)
        scorer = Scorer(settings.params, self.inputs.estimator, self.job.metrics)
        return scorer.evaluate(origin.step, input_fn, self.inputs.eval_count)[0]

    def run(self, has_trained: bool) -> Outcome:
        params, inputs, engine, data = self.settings.params, self.inputs, self.inputs.estimator.engine, self.inputs.data
        engine.barrier()  # The chief has then saved what all are about to read.
        chosen = Origin(CheckpointFolder(params.model_dir).load_named(params.checkpoint))
        confidence, as_eval, scored = Confidence(engine, self.job, data, inputs), _in_mode(self.settings, "eval"), None
        headline = self.reporter.headline
        is_outdated = self.latest is not None or bool(engine.largest(bool(headline and headline.step != chosen.step)))
        if params.evaluates and is_outdated:
            runner = answering.on_one_host(inputs.classifier, inputs.estimator)
            self.reporter.add_evaluation(scored := self._scores(as_eval, chosen), runner, is_latest=False)
        if params.data_dir != FROM_PYTHON or "validation" in data.splits:
            as_eval, tempered = confidence.applied(as_eval, chosen)
            if self.job.wants_scores and (scored is None or as_eval.params.learnt.temperature != 1):
                scored = self._scores(as_eval, tempered)
        self.reporter.write_page()
        self.reporter.judge()
        path = ""
        if params.exports and engine.devices.is_chief:
            settings, exported = confidence.applied(_in_mode(chosen.applied_to(self.settings), "export"), chosen)
            path = writing.export(settings, data, exported.arrays, exported.step, unless_there=not has_trained)
        if scored is None or not self.job.wants_scores:
            return Outcome(export_path=path)
        return Outcome(
            scored.as_result(params.eval_split), path, (self.settings, data.split(params.eval_split), scored)
        )
