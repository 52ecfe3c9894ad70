"""Records a run's lowering as code, and again with each fix that applies to it."""

import dataclasses
from collections.abc import Iterator

import torch

from explorer.arguments import Settings
from explorer.backends.calls import Call
from explorer.capture.hooks import observing
from explorer.capture.observation import Observation
from explorer.devices.program_files import modules_for
from explorer.fx import buffers, nodes
from explorer.fx.programs import Programs, module_of
from explorer.recipe import fixes, flows
from explorer.recipe.fixes.external_weights import TagDelegateWeights
from explorer.recipe.recipe import QUANTIZED_KERNELS, Recipe
from explorer.recipe.reexport import dynamic_shapes_of
from explorer.recipe.script import Facts, script
from explorer.record.run import Record
from explorer.sources.workload import Workload


def write_scripts(
    observation: Observation, recipe: Recipe, workload: Workload, settings: Settings
) -> None:
    """Fill in the record's `scripts` and `cures`. Findings offer only a fix that has a script."""
    record, edge = observation.record, observation.artefacts.edge
    if any(backend.cannot_lower() for backend in recipe.backends):
        return
    was_tagged = bool(record.refusals or record.partitions)
    with observing(record, "export", "This lowering as code, with the fixes that apply"):
        facts = _facts(observation, recipe, workload)

        def code(lowering: Recipe, kernels: tuple[str, ...] | None = None) -> str:
            if kernels is None:
                may_need = "quantize" in record.stages and lowering.may_need_kernels
                kernels = QUANTIZED_KERNELS if may_need else ()
            own = dataclasses.replace(facts, kernels=kernels)
            return script(
                lowering, list(workload.inputs), own, workload.code_for(lowering, settings)
            )

        record.scripts = {"": code(_without_idle_steps(recipe, observation), _kernels(record))}
        for fix in fixes.on_offer(recipe, record):
            if not fix.applies_to(workload.programs):
                continue
            if fix.advice:
                effect = fixes.effect_of(fix, record, edge.programs if was_tagged and edge else {})
                if effect.op_ids:
                    record.cures[str(fix)] = effect
                elif record.tried_fixes.get(str(fix)) != "cures":
                    continue
            fixed = workload.defaults.applied(fixes.applied(recipe, [str(fix)]))
            record.scripts[str(fix)] = code(fixed)
            fix.add_labels(record)


def _kernels(record: Record) -> tuple[str, ...] | None:
    """The modules that register the emitted program's kernels. None if there is no program."""
    if record.program is None:
        return None
    return modules_for((e.name for e in record.program.instructions if e.kind == "kernel"), ())


def _without_idle_steps(recipe: Recipe, observation: Observation) -> Recipe:
    """The recipe without the fixes' passes and rewrites that ran and changed nothing."""
    runs = [run for history in observation.record.histories for run in history.passes]
    idle = {run.name for run in runs} - {run.name for run in runs if run.changes_graph}
    # It works on the nodes' metadata, which a pass's history does not show.
    idle.discard(TagDelegateWeights.__name__)

    def working(passes: tuple[Call, ...]) -> tuple[Call, ...]:
        return tuple(e for e in passes if not (e.pasted and e.function.__name__ in idle))

    if observation.record.failure and observation.record.program is None:
        return recipe
    return dataclasses.replace(
        recipe,
        rewrites=tuple(e for e in recipe.rewrites if e not in observation.artefacts.idle_rewrites),
        extra_passes=working(recipe.extra_passes),
        emit_passes=working(recipe.emit_passes),
    )


def _facts(observation: Observation, recipe: Recipe, workload: Workload) -> Facts:
    emitted, examples = observation.artefacts.emitted, workload.examples.values()
    facts = Facts(
        model=workload.to_export,
        declared_shapes=workload.dynamic_shapes,
        has_data_files=bool(emitted and emitted._tensor_data),
    )
    if recipe.quantizing is None:
        return facts
    programs = workload.programs
    calls = (node for program in programs.values() for node in program.graph.nodes)
    state, unseen = buffers.state_of(programs), set(_read_with_no_copy(programs))
    return dataclasses.replace(
        facts,
        quantized_shapes=observation.artefacts.quantized_shapes or dict(_shapes(recipe, workload)),
        has_args=any(args for args, _ in examples),
        has_kwargs=any(kwargs for _, kwargs in examples),
        batch_forms=frozenset(form for e in workload.calibration.values() for form in e.forms),
        has_integer_scalars=any(map(flows.has_integer_scalar, calls)),
        state=state,
        unseen_state=[name for name in state if name in unseen],
    )


def _shapes(recipe: Recipe, workload: Workload) -> Iterator[tuple[str, object]]:
    """The `dynamic_shapes` that the export after quantising would try, in a run that made none."""
    model = workload.to_export if recipe.quantizing and recipe.quantizing.config else None
    for method, program in workload.programs.items():
        if program.range_constraints and program.example_inputs:
            module = program.module() if model is None else module_of(model, method)
            yield method, dynamic_shapes_of(program, module, by_name=True)


def _read_with_no_copy(programs: Programs) -> Iterator[str]:
    """The buffers that a method reads, and writes to by no op that `convert_pt2e` looks for."""
    aten = torch.ops.aten
    seen = (aten.copy_.default, aten.index_put_.default, aten.index_copy_.default)
    for program in programs.values():
        names = program.graph_signature.inputs_to_buffers
        for node in program.graph.find_nodes(op="placeholder"):
            is_seen = any(e.target in seen and nodes.written_by(e) is node for e in node.users)
            if node.name in names and node.users and not is_seen:
                yield names[node.name]
