"""What `snugfit pack` does."""

import argparse
import warnings
from pathlib import Path

from snugfit.cli.outputs import check_outputs
from snugfit.cli.packing import SECONDS_TO_FIT, SECONDS_TO_LOWER
from snugfit.cli.packing_sheet import BufferSheet, listed, read_sheet, solution_text
from snugfit.errors import BudgetError, InputError
from snugfit.files import write_text
from snugfit.planner.placement import Placement, first_fault, place
from snugfit.tables import as_text


def pack(options: argparse.Namespace) -> None:
    is_check, output = options.check is not None, options.output
    inputs = [given for given in (options.problem, options.check) if isinstance(given, Path)]
    if is_check and output:  # the command that made the file, with --check added
        inputs, output = [*inputs, output], None
    if not inputs or not (is_check or output):
        raise InputError("name a PROBLEM.csv and --output SOLUTION.csv, or --check SOLUTION.csv")
    if len(inputs) > 2:
        raise InputError("--check names the solution and writes none; leave out --output")
    sheet = read_sheet(inputs[-1], is_solution=is_check)
    if len(inputs) == 2:
        _compare(read_sheet(inputs[0], is_solution=False), sheet, *inputs)
    if unheld := [
        row for row in sheet.rows if row.block.lower == row.block.upper and row.block.size
    ]:
        text = f"{unheld[0]} ends as it starts, so it is never held and may overlap any buffer"
        warnings.warn(f"{text} (rows like it: {len(unheld):,})", stacklevel=1)
    outputs = {"--output": output, "--html": options.html}
    check_outputs({option: path for option, path in outputs.items() if path}, inputs)

    if is_check:
        placement = _checked(sheet, options.capacity, inputs[-1])
    else:
        placement = _placed(sheet, options.capacity, options.time_limit)
    texts = {output: solution_text(sheet, placement.offsets)} if output else {}
    if options.html:
        from snugfit.reports.html.buffer_map import buffer_map  # slow to import

        ids = [row.id for row in sheet.rows]
        texts[options.html] = buffer_map(
            inputs[0].name, ids, sheet.blocks, placement, options.capacity
        )
    for path, text in texts.items():
        write_text(path, text)
    print(f"buffers      {len(sheet.rows):,}{', all valid' if is_check else ''}")
    print(f"height       {placement.height:,} bytes")
    print(f"lower bound  {placement.lower_bound:,} bytes")
    print(f"optimal      {placement.verdict}")


def _placed(sheet: BufferSheet, capacity: int | None, seconds: float | None) -> Placement:
    seconds = seconds or (SECONDS_TO_LOWER if capacity is None else SECONDS_TO_FIT)
    placement = place(sheet.blocks, capacity, seconds=seconds)
    if fault := first_fault(sheet.blocks, placement.offsets):
        raise AssertionError(f"the solver is wrong: {fault}")
    _, height, bound, _ = placement
    if capacity is None or height <= capacity:
        return placement
    if bound > capacity:
        cause = f"the buffers cannot fit {capacity:,} bytes"
    else:
        cause = f"found no way to fit {capacity:,} bytes, though one may exist"
        cause += f" (--time-limit is {seconds:g} s)"
    raise BudgetError(f"{cause}. They need at least {bound:,}, and fit {height:,}.", height)


def _checked(sheet: BufferSheet, capacity: int | None, path: Path) -> Placement:
    blocks, offsets = sheet.blocks, tuple(row.offset or 0 for row in sheet.rows)
    if fault := first_fault(blocks, offsets, capacity):
        other = "" if fault.other is None else f" {sheet.rows[fault.other]}"
        raise InputError(f"{path}: {sheet.rows[fault.block]} {fault.reason}{other}")
    height = max(offset + block.size for offset, block in zip(offsets, blocks, strict=True))
    bound = place(blocks, seconds=0, effort=0).lower_bound
    return Placement(offsets, height, bound, height == bound)


def _compare(
    problem: BufferSheet, solution: BufferSheet, problem_path: Path, solution_path: Path
) -> None:
    asked = {as_text(row.id): row for row in problem.rows}
    differences = []
    for row in solution.rows:
        if (original := asked.pop(as_text(row.id), None)) is None:
            differences.append(f"{row} is not in {problem_path}")
        elif original.block != row.block:
            differences.append(f"{row} differs from line {original.line} of {problem_path}")
    differences += [f"{row} of {problem_path} is missing" for row in asked.values()]
    if differences:
        raise InputError(f"{solution_path}: {listed(differences)}")
