"""Run clang-tidy once on each C++ file of a build: tidy.py BUILD_FOLDER JOBS."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main(build: Path, jobs: int) -> int:
    # Some files are compiled several times. The first is the real binding and the baseline set.
    entries = reversed(json.loads((build / "compile_commands.json").read_text()))
    commands = {entry["file"]: entry for entry in entries if entry["file"].endswith(".cpp")}
    # clang-tidy comes without omp.h. GCC's serves, but for an attribute form that only GCC knows.
    headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    extras = [f"--extra-arg=-idirafter{headers}", "--extra-arg=-D__malloc__(free)=__malloc__"]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def check(file: str) -> bool:
            command = ["clang-tidy", "--quiet", "-p", folder, *extras, file]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                print(result.stdout or result.stderr)
            return result.returncode == 0

        with ThreadPoolExecutor(jobs) as pool:
            passed = list(pool.map(check, commands))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
