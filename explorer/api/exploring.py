"""`explore`: one model, lowered and measured once."""

from explorer.api.progress import RunProgress
from explorer.api.run import Run
from explorer.arguments import Arguments
from explorer.arguments.signatures import takes
from explorer.capture.log_capture import silenced
from explorer.errors import WrongValue
from explorer.pipeline.preparing import is_pte, model_files, prepare
from explorer.sources.forms import model_in
from explorer.util.files import real_path


@takes(Arguments, "explore")
def explore(arguments: Arguments) -> Run:
    """Lower a model through the real ExecuTorch pipeline, run it, and record every stage.

    Only a wrong call raises. If a stage fails, or you press Ctrl-C, you get a partial run.
    A `.pte` is read and then run, so pass only one that you trust.
    """
    if is_pte(model_in(arguments.model)):
        return _run_of_pte(arguments)
    experiment, recipe = prepare(arguments)
    arguments.refuse_unused(quantizes=bool(recipe.quantizing))
    with RunProgress(arguments.progress) as line:
        record = experiment.run(recipe, arguments.last_stage, line)
    return Run(record)._made_from(*model_files(arguments.model))


def _run_of_pte(arguments: Arguments) -> Run:
    for each in arguments.given:
        if not each.applies_to(".pte"):
            raise WrongValue(f"{each.name} needs the model: a .pte is already lowered")
    with silenced():
        from explorer.pipeline import bare

    with RunProgress(arguments.progress) as line:
        record, files = bare.run(arguments, line)
    return Run(record)._made_from(*map(real_path, files))
