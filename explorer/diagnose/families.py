"""Recognises common errors of torch.export and ExecuTorch, and explains each in plain words.

The patterns match upstream's messages, and never the explorer's own.
"""

import re
from dataclasses import dataclass

from explorer.capture.export_lines import IN_AN_RNN
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, FailureCause
from explorer.util import units


@dataclass(frozen=True)
class _Family:
    """Errors that share one cause and one piece of advice.

    Attributes:
        pattern: A regular expression to search for in upstream's message.
        lead: The explanation. It may use the pattern's named groups, and `{op}`, which is the
            failure's op unless a group has that name.
        inside: A regular expression that the traceback must match too. Its groups serve `lead`.
    """

    cause: FailureCause
    pattern: str
    lead: str
    advice: str
    inside: str = ""


_ON_DATA = r"data-dependent expression|Data-dependent|DataDependentOutput|DynamicOutputShape"
_RAW_HEADS = (
    "Export the raw heads, which give a box and scores for every anchor. Apply the threshold and "
    "non-maximum suppression in the app."
)
_IN_CONTROL_FLOW = (
    _Family(
        "control_flow",
        r"Input mutation detected",
        "This line writes to a tensor from outside its branch or loop body, which export does not "
        "allow.",
        "Write to a `.clone()` of it, or return the new value. To update a buffer, return its "
        "value from every branch, and `copy_` that into it afterwards.",
    ),
    _Family(
        "control_flow",
        r"-to-output aliasing",
        "This branch or loop body returns one of its operands, a view of one, or one tensor twice.",
        "Return a `.clone()` of that tensor.",
    ),
    _Family(
        "control_flow",
        r"Input-to-input aliasing",
        "Two tensors that this branch or loop body reads share their memory.",
        "Pass it a `.clone()` of one of them.",
    ),
    _Family(
        "control_flow",
        r"HOP: Unsafe side effect",
        "This line changes an attribute, a list or a variable from outside its branch or loop "
        "body, which export does not allow.",
        "Return the value from every branch, and store it afterwards.",
    ),
    _Family(
        "control_flow",
        r"merging two branches' output in torch\.cond|[Ee]xpected (?:true_fn|branches).*same|"
        r"Unmatched output spec from torch\.cond|unsupported branch return type",
        "The two branches of `torch.cond` differ in what they return.",
        "Return the same number of tensors from both, with the same dtypes and ranks.",
    ),
    _Family(
        "control_flow",
        r"strides of the two branches' output",
        "The two branches of `torch.cond` return tensors in different memory orders.",
        "Call `.contiguous()` on what each returns.",
    ),
    _Family(
        "control_flow",
        r"Expected pred to be bool|unsupported cond_fn return type",
        "This condition has more than one value.",
        "Reduce it with `.any()` or `.all()`. To choose for each element, use `torch.where`.",
    ),
    _Family(
        "control_flow",
        r"Expect (?:operands|carried_inputs) to be a tuple",
        "The operands of this branch or loop are not a tuple of tensors.",
        "Pass only tensors, in a tuple. Let the function read other values from its closure.",
    ),
    _Family(
        "control_flow",
        r"Expected (?:body_fn_output and carried_inputs|init and carry) to have same",
        "This loop body returns values that differ from those it was given, in number, shape, "
        "dtype or memory order.",
        "Keep them alike. For a tensor that grows, allocate its full size first and fill it in.",
    ),
)
_IN_TORCHS_HELPERS = (
    _Family(
        "torch_helper",
        r"but got FakeTensor",
        "The shape of a packed sequence depends on the values of its lengths, which export cannot "
        "know.",
        "Run the layer on the padded batch. Pick each sequence's last step from its output, as in "
        "`output[torch.arange(batch), lengths - 1]`. A backward direction also reads the padding.",
        inside=IN_AN_RNN,
    ),
    _Family(
        "torch_helper",
        _ON_DATA,
        "This transformer reads the mask's values to see whether it is causal, which export "
        "cannot do.",
        "Pass `is_causal=False`, or `tgt_is_causal=False` to a decoder. The mask still applies.",
        inside=r"in _detect_is_causal_mask",
    ),
    _Family(
        "torch_helper",
        _ON_DATA,
        "`one_hot` takes its number of classes from the largest value, which export cannot know.",
        "Pass `num_classes`.",
        inside=r"one_hot",
    ),
    _Family(
        "torch_helper",
        _ON_DATA,
        "`AdaptiveLogSoftmaxWithLoss` picks the clusters to compute by its input's values.",
        "Use `log_prob(x)`, and `.argmax(1)` of that for a prediction.",
        inside=r"nn/modules/adaptive\.py",
    ),
    _Family(
        "torch_helper",
        _ON_DATA,
        "This distribution checks the values of its arguments, which export cannot do.",
        "Make it with `validate_args=False`.",
        inside=r"distributions/distribution\.py",
    ),
    _Family(
        "torch_helper",
        r"[Uu]ninitialized ?[Pp]arameter",
        "A lazy module has no weights yet.",
        "Load the model's weights, or call it once, before exporting.",
    ),
    _Family(
        "torch_helper",
        r"guard on data-dependent expression (?:Eq|Ne)\(u\d+, 1\)",
        "`{helper}` branches on the values in a tensor, and export records only one path.",
        "Write its formula out on this line, without its checks.",
        inside=r'nn/functional\.py", line \d+, in (?P<helper>\w+)\n    (?:el)?if ',
    ),
)
_IN_EXPORT = (
    *_IN_CONTROL_FLOW,
    *_IN_TORCHS_HELPERS,
    _Family(
        "post_processing",
        _ON_DATA,
        "This is a detector's post-processing: how many boxes it keeps depends on their scores.",
        _RAW_HEADS,
        inside=r"(?i)(?:, in |\n    [^\n]*?)\w*(?:nms|non_max|detections|proposals|boxes)",
    ),
    _Family(
        "data_dependent",
        r"data-dependent expression.*Size-like symbols: u\d",
        "This line makes a size that depends on the values in a tensor, and export needs to know "
        "that size.",
        "Keep the shape fixed with a mask (`torch.where`) in place of selecting. Or state what "
        "always holds right after this line, as in `torch._check(kept.shape[0] > 2)`, and use "
        "`.shape[0]`, not `len`.",
    ),
    _Family(
        "data_dependent",
        # A guard that compares the value is a branch, which is the next family.
        r"data-dependent expression (?!Eq\(|Ne\()[^<>\n]*?zuf\d[^<>\n]*? \(unhinted|"
        r"Could not extract specialized integer|"
        r"DataDependentOutputException|Unsupported Tensor\.item\(\)",
        "This line uses a tensor's value as a Python number, which export cannot know.",
        "Keep it a tensor: use torch's functions in place of `math`, `int` and `float`. For a "
        "loop or a slice, run to the largest count and mask the rest.",
    ),
    _Family(
        "data_dependent",
        r"data-dependent expression|Data-dependent (?:branching|jump|assertion)",
        "What this line does depends on the values in a tensor, and export records only one path.",
        "Compute both results and choose with `torch.where`, or put the branches in `torch.cond`. "
        "For a loop, use a fixed count. If one side always holds, say so with `torch._check`.",
    ),
    _Family(
        "violated_dim",
        r"(?P<size>\d+) not in range \[(?P<low>\d+), (?P<high>\w+)\]",
        "The example has an axis of length {size}, and its `Dim` allows {low} to {high}.",
        "Give an example within that range, or widen the `Dim` with `min=` or `max=`.",
    ),
    _Family(
        "bad_dynamic_shapes",
        r"mismatch between the structure of|top-level keys must be the arg names|"
        r"specified at `dynamic_shapes|Cannot represent dynamic shape",
        "`dynamic_shapes` does not have the same structure as the inputs.",
        "Give one entry for each input, in order or by name: a dict from axis to `Dim` for a "
        "tensor, and None for anything fixed. `torch.export.ShapesCollection` does the layout.",
    ),
    _Family(
        "bad_dynamic_shapes",
        r"Found different definitions .* for the same symbolic dimension",
        "Two `Dim`s have one name and different ranges.",
        "Make one `Dim` and use it for both axes, or give them different names.",
    ),
    _Family(
        "not_flattened",
        r"Found <class '(?:[^']*\.)?(?P<kind>\w+)'> in output",
        "The model returns a `{kind}`, which export cannot take apart into tensors.",
        "Return its tensors in a tuple or a dict, or register the class with "
        "`torch.export.register_dataclass` or `torch.utils._pytree.register_pytree_node`.",
    ),
    _Family(
        "not_flattened",
        r"(?:Unsupported input type|one of the inputs with type) "
        r"<class '(?:[^']*\.)?(?P<kind>\w+)'",
        "One of the inputs is a `{kind}`, which export cannot take apart into tensors.",
        "Pass its tensors as arguments, or register the class with "
        "`torch.export.register_dataclass` or `torch.utils._pytree.register_pytree_node`.",
    ),
    _Family(
        "untraceable",
        r"\.numpy\(\) is not supported|Can't call numpy\(\)|Cannot access data pointer",
        "This line hands a tensor to NumPy or to other code outside torch, which export cannot "
        "follow.",
        "Write it with torch's ops, or wrap it as a custom op with `torch.library.custom_op`.",
    ),
    _Family(
        "untraceable",
        r"Exporting a ScriptModule is not supported",
        "The model is a TorchScript module, which export cannot trace.",
        "Export the `nn.Module` that it was scripted or traced from.",
    ),
    _Family(
        "untraceable",
        r"Constant (?P<name>\S+) is mutated in the forward method",
        "The model writes to the tensor `{name}`, which is a plain attribute.",
        "Register it with `register_buffer`.",
    ),
    _Family(
        "untraceable",
        r"no fake impl registered for|register(?:ed)? (?:a|an) (?:fake impl|abstract impl)",
        "This line calls a custom op whose output shapes export cannot work out.",
        "Give the op a function that makes empty outputs, with `torch.library.register_fake`.",
    ),
)
_COMPLEX = _Family(
    "dtypes",
    r"torch\.complex\d+|'complex' object|Complex(?:Half|Float|Double)",
    "{op} works on complex numbers, which most of ExecuTorch's ops do not take.",
    "Keep the real and imaginary parts as two real tensors, and write the arithmetic out.",
)
_IN_LOWERING = (
    _COMPLEX,
    _Family(
        "post_processing",
        r"torchvision(?:::|\.)nms",
        "This is a detector's post-processing, and ExecuTorch has no kernel for its `nms`.",
        _RAW_HEADS,
    ),
    _Family(
        "dtypes",
        r"mismatched dtypes:.*?with args: \{(?P<dtypes>[^}]*)\}",
        "{op} has {dtypes}, which the edge dialect does not take together.",
        "Give its inputs one dtype, and one that the op takes: convert with `.to(...)` on that "
        "line, or give the example inputs that dtype.",
    ),
    _Family(
        "data_dependent",
        r"data-dependent expression",
        "{op} is given an index or a size that depends on the values in a tensor, and cannot be "
        "decomposed without knowing it.",
        "Index with the tensor itself (`index_select`, `index_put`), without `.item()`. Or state "
        "its range first, with `torch._check(i >= 0)` and `torch._check(i < n)`.",
    ),
    _Family(
        "not_core",
        r"Operator (?:torch\._ops\.)?(?P<name>\S+) is not (?:in Core ATen opset|an Edge operator)",
        "`{name}` is outside the Core ATen set, and export does not decompose it.",
        "Write that line with other ops. If your runtime or delegate has a kernel for it, list "
        "it in `EdgeCompileConfig(_core_aten_ops_exception_list=...)`.",
    ),
    _Family(
        "unbounded_size",
        r"Cannot evaluate a finite upper bound|upper bound evaluation|[Uu]nbounded dynamic",
        "The size of the output of {op} has no upper bound, so its memory cannot be planned.",
        "State a bound before that line, as in `torch._check(size <= 1024)`. For an input's "
        "axis, give its `Dim` a `max`.",
    ),
    _Family(
        "not_emitted",
        r"invalid target for call_function|op\.__name__ in \(.alloc|"
        r"Operator '.*(?:sym_|built-in).*' is not an allowed operator",
        "This line does arithmetic on a dynamic size ({op}) that cannot be emitted: the runtime "
        "has only the simplest operators on sizes.",
        "Put the size in a tensor first, as in `torch.full((), x.shape[0], dtype=torch.float32)`, "
        "and compute with that. For a size, write a power as a product.",
    ),
    _Family(
        "not_emitted",
        r"Returning (?P<value>.{1,60}) is not yet supported in the emitter",
        "The model returns `{value}`, which an ExecuTorch program cannot return.",
        "Return only tensors and numbers.",
    ),
    _Family(
        "not_flattened",
        r"No registered serialization name for <class '(?P<kind>[\w.]+)'>",
        "The model takes or returns a `{kind}`, whose structure a program cannot store.",
        "Use a plain tuple, as in `return tuple(x.max(1))`. Or register your own class with a "
        "`serialized_type_name`.",
    ),
    _Family(
        "not_emitted",
        r"Unsupported control flow operator: (?P<op>\S+)",
        "The control flow {op} cannot be emitted.",
        "Write it with `torch.cond`, or as a Python loop of a fixed count.",
    ),
    _Family(
        "not_emitted",
        r"Unsupported constant type: (?P<kind>\w+)|Unknown list type",
        "{op} has an argument of a type that a program cannot hold.",
        "Pass tensors, numbers, or lists of one of those.",
    ),
    _Family(
        "not_emitted",
        r"memory_format that is unsupported|Aten dialect must be contiguous|"
        r"dim_order.*(?:not supported|[Uu]nsupported)",
        "A tensor has a memory order that ExecuTorch does not take.",
        "Call `.contiguous()` on it, or on the weight or the example that it comes from.",
    ),
)
_IN_THE_RUNTIME = (
    _COMPLEX,
    _Family(
        "runtime_check",
        r"Unhandled dtype (?P<dtype>\w+) for",
        "The runtime's kernel for {op} does not take the dtype {dtype}.",
        "Convert its input with `.to(torch.float32)`, or `.long()` for integers, and its result "
        "back.",
    ),
    _Family(
        "runtime_check",
        r"(?P<said>Expected (?:to find|dtype|ind\w+ to have type)[^\n]*|"
        r"Tensors do not match: dtype)",
        "The runtime's kernel for {op} does not take these dtypes: “{said}”.",
        "Convert its inputs with `.to(...)` on that line. Indices must be int64.",
    ),
    _Family(
        "runtime_check",
        r"rank too large (?P<rank>\d+) > (?P<most>\d+)",
        "A tensor has {rank} axes, and the runtime holds at most {most}.",
        "Merge axes with `reshape`, or drop those of length 1.",
    ),
    _Family(
        "runtime_check",
        # The C++ condition before `): ` may name an index too.
        r"(?P<said>[Ii]nd(?:ex|ices)(?:(?!\): )[^\n])*"
        r"(?:out of (?:range|bounds)|>= weight\.size)[^\n]*)",
        "{op} was given an index that is out of range: “{said}”.",
        "Check the input that the index comes from, or `clamp` it. Most kernels take no negative "
        "index.",
    ),
    _Family(
        "runtime_check",
        r"different dim orders|default or channels last dim order|is_default_dim_order|"
        r"is_contiguous_dim_order|Tensor is not contiguous",
        "The runtime's kernel for {op} does not take its inputs in this memory order.",
        "Call `.contiguous()` on them on that line, or export with contiguous examples.",
    ),
    _Family(
        "runtime_check",
        r"Attempted to resize a (?:static|bounded) tensor",
        "The output of {op} does not fit the memory that was planned for it.",
        "Give the dynamic axes that it depends on a `max` that covers this input.",
    ),
    _Family(
        "runtime_check",
        r"integer division by zero",
        "{op} divides integers by zero.",
        "Make sure that the divisor is never zero, as with `clamp(min=1)`.",
    ),
    _Family(
        "runtime_check",
        r"Check failed \((?P<check>[^\n]*)\): ?(?P<said>[^\n]*)",
        "The runtime's kernel for {op} does not take these arguments: it needs `{check}`. {said}",
        "Change the call on that line so that this holds, or write it with other ops.",
    ),
)
_IF_TOO_SLOW = Suggestion(
    "If the model is only slow, raise `timeout`. Otherwise look for a loop that never ends."
)
_BY_STAGE = {"export": _IN_EXPORT, "verify": _IN_THE_RUNTIME, "benchmark": _IN_THE_RUNTIME}


def explained(failure: Failure) -> Failure:
    """The failure with its family's explanation and advice, unless it has its own or no family."""
    if failure.kind != "error" or failure.cause or failure.suggestion:
        return failure
    if failure.stopped_after is not None:
        lead = f"One call did not finish within {failure.stopped_after:g} s, and was stopped."
        return failure.restated(lead, "hung", _IF_TOO_SLOW)
    for family in _BY_STAGE.get(failure.stage, _IN_LOWERING):
        match = re.search(family.pattern, f"{failure.message}\n{failure.op or ''}", re.DOTALL)
        if match and (where := re.search(family.inside, failure.traceback)):
            found = match.groupdict("") | where.groupdict("")
            op = found.get("op") or units.short_op(failure.op or "")
            found["op"] = f"`{op}`" if op else "an op"
            named = (op,) if op and "{op}" in family.lead else ()
            if "dtypes" in found:
                names = re.findall(r"torch\.(\w+)", found["dtypes"])
                found["dtypes"] = units.listing(list(dict.fromkeys(names)))
            lead = family.lead.format(**found).strip()
            return failure.restated(
                lead[0].upper() + lead[1:], family.cause, Suggestion(family.advice), named
            )
    return failure
