"""Write the stored files that are missing, and what release 0.1.0 makes of them.

Copy this folder into a built checkout of commit 5fffbd8, run `python -m tests.released.make` there, and copy
`files` back. Files that later code wrote would prove nothing.
"""

import json

from tests.released.cases import CASES, FILES, flattened

if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    lines = []
    for name, case in CASES.items():
        if not (FILES / name).exists():
            case.write(FILES / name)
        exact = json.dumps(flattened(case.use(FILES / name)))
        results = json.loads(exact, parse_float=lambda text: float(f"{float(text):.6g}"))
        lines.append(f"{json.dumps(name)}: {json.dumps(results, separators=(',', ':'))}")
    (FILES / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
