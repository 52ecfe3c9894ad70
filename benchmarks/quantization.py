"""Static int8 on a pretrained ResNet: well calibrated, with the offered fix, and badly calibrated.

python benchmarks/quantization.py
"""

import models

import explorer


def measured(title: str, divisor: float, fixes: list[str]) -> explorer.Run:
    example, *others = models.crops(4, seed=0)
    run = explorer.explore(
        models.resnet(),
        example,
        until="verify",
        check_inputs=others,
        quantize="int8",
        calibration=models.crops(8, seed=1, divisor=divisor),
        fixes=fixes,
        progress=False,
    )
    row, in_float = run.accuracy.iloc[0], (~run.quantization.quantized).sum()
    figures = f"{row.sqnr_db:5.1f} dB {row.top1_agreement:5.0%}"
    print(f"{title:<18}{figures}  {in_float} layers in float  {run.findings.kind[0]}", flush=True)
    return run


if __name__ == "__main__":
    good = measured("well calibrated", 255, [])
    measured("with the fix", 255, [good.findings.fix[0]])
    measured("badly calibrated", 255 * 255, [])
