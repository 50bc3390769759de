"""ATC's command line, and the shell script that runs it for every segment."""

import shlex

from specc.ascend.chips.target import KERNELS
from specc.ascend.package.built import WEIGHTS
from specc.ascend.package.read import LOGS, MODELS, atc_segments, segment_file, shape_of
from specc.schemas.package_pb2 import Package

SCRIPT = "build.sh"

# Each call runs in a folder of its own, two below the package's, because ATC litters where it runs. Relative paths
# keep the user's folder names, in which ATC allows few characters, out of its flags.
WORK = "work"
OUTPUT = "model"

_PROLOGUE = f"""#!/bin/sh
# Compiles each segment to an OM model. It needs CANN's atc on the PATH, but no NPU and no specc.
# Finished models are kept, so running it again resumes.
set -eu
cd -- "$(dirname -- "$0")"
command -v atc >/dev/null || {{ echo "atc is not on the PATH: source CANN's set_env.sh" >&2; exit 3; }}
mkdir -p {MODELS} {LOGS} {WORK}/{KERNELS}
trap 'rm -rf {WORK}' EXIT

is_built() {{
  for model in "{MODELS}/$1"*.om; do
    [ ! -f "$model" ] || return 0
  done
  return 1
}}

keep_weights() {{
  for weight in "{WORK}/$1/{WEIGHTS}"/weight_*; do
    [ -f "$weight" ] || continue
    mkdir -p {MODELS}/{WEIGHTS}
    mv "$weight" {MODELS}/{WEIGHTS}/
    echo "${{weight##*/}}" >>"{MODELS}/$1.weights"
  done
}}

build() {{
  name=$1
  shift
  ! is_built "$name" || return 0
  echo "building $name" >&2
  rm -rf "{WORK}/$name" "{MODELS}/$name.weights" && mkdir "{WORK}/$name"
  if (cd "{WORK}/$name" && exec "$@") >"{LOGS}/$name.log" 2>&1; then
    keep_weights "$name"
    for model in "{WORK}/$name/{OUTPUT}"*.om; do
      [ "$(head -c 4 "$model" 2>/dev/null)" != IMOD ] || mv "$model" "{MODELS}/$name${{model##*/{OUTPUT}}}"
    done
  fi
  rm -rf "{WORK}/$name"
  is_built "$name" || {{ echo "atc made no model: see $PWD/{LOGS}/$name.log" >&2; exit 3; }}
}}

"""


def atc_flags(package: Package, segment: Package.Segment) -> list[str]:
    shapes = ";".join(f"{tensor.name}:{','.join(map(str, shape_of(tensor)))}" for tensor in segment.inputs)
    return [
        "--framework=5",
        f"--model=../../{segment_file(segment)}",
        f"--output={OUTPUT}",
        f"--soc_version={package.soc}",
        f"--input_format={segment.input_format}",
        f"--input_shape={shapes}",
        f"--precision_mode_v2={package.precision}",
        *(
            [f"--keep_dtype=../../{segment_file(segment, 'keep')}"]
            if segment.keeps_types and package.precision != "origin"
            else []
        ),
        *([f"--insert_op_conf=../../{segment_file(segment, 'aipp')}"] if segment.HasField("image") else []),
        *(["--external_weight=1"] if package.shares_constants else []),
        *package.flags,
    ]


def build_script(package: Package) -> str:
    calls = (["build", segment.name, "atc", *atc_flags(package, segment)] for segment in atc_segments(package))
    return _PROLOGUE + "".join(f"{shlex.join(call)}\n" for call in calls)
