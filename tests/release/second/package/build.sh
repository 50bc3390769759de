#!/bin/sh
# Compiles each segment to an OM model. It needs CANN's atc on the PATH, but no NPU and no specc.
# Finished models are kept, so running it again resumes.
set -eu
cd -- "$(dirname -- "$0")"
command -v atc >/dev/null || { echo "atc is not on the PATH: source CANN's set_env.sh" >&2; exit 3; }
mkdir -p models logs work/kernels
trap 'rm -rf work' EXIT

is_built() {
  for model in "models/$1"*.om; do
    [ ! -f "$model" ] || return 0
  done
  return 1
}

keep_weights() {
  for weight in "work/$1/weight"/weight_*; do
    [ -f "$weight" ] || continue
    mkdir -p models/weight
    mv "$weight" models/weight/
    echo "${weight##*/}" >>"models/$1.weights"
  done
}

build() {
  name=$1
  shift
  ! is_built "$name" || return 0
  echo "building $name" >&2
  rm -rf "work/$name" "models/$name.weights" && mkdir "work/$name"
  if (cd "work/$name" && exec "$@") >"logs/$name.log" 2>&1; then
    keep_weights "$name"
    for model in "work/$name/model"*.om; do
      [ "$(head -c 4 "$model" 2>/dev/null)" != IMOD ] || mv "$model" "models/$name${model##*/model}"
    done
  fi
  rm -rf "work/$name"
  is_built "$name" || { echo "atc made no model: see $PWD/logs/$name.log" >&2; exit 3; }
}

build b089bc32c2e3bd79cec2 atc --framework=5 --model=../../segments/b089bc32c2e3bd79cec2.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,15;input1:;input2:;input3:;input4:;input5:;input6:;input7:;input8:;input9:31,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 80e6a4ca5d86d4afc750 atc --framework=5 --model=../../segments/80e6a4ca5d86d4afc750.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,15,64;input1:1,2;input2:1,1,16,16;input3:1,1,16,16;input4:64;input5:64,32;input6:64,16;input7:64,16;input8:;input9:15;input10:16,8;input11:16,8;input12:31;input13:31;input14:30,31;input15:32,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build aec66ae0022796926254 atc --framework=5 --model=../../segments/aec66ae0022796926254.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,15,64;input1:1,15,64;input2:64;input3:64,48;input4:64,48;input5:48,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build b3188427880b4b195476 atc --framework=5 --model=../../segments/b3188427880b4b195476.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,15,64;input1:1,15,64;input2:1,2;input3:;input4:1,1;input5:64,31' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 82568150356f99d63e17 atc --framework=5 --model=../../segments/82568150356f99d63e17.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,15;input1:;input2:;input3:;input4:;input5:;input6:;input7:;input8:;input9:30,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 8adbbc755a9736f85f44 atc --framework=5 --model=../../segments/8adbbc755a9736f85f44.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,15,64;input1:1,15,64;input2:1,2;input3:;input4:1,1;input5:64,30' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 70e35fab83304cd19e65 atc --framework=5 --model=../../segments/70e35fab83304cd19e65.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,1;input1:;input2:;input3:;input4:;input5:;input6:;input7:;input8:;input9:31,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 5dc250bb0545e677fd59 atc --framework=5 --model=../../segments/5dc250bb0545e677fd59.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,1,64;input1:1,2;input2:1,1,16,16;input3:1,1,16,16;input4:64;input5:64,32;input6:64,16;input7:64,16;input8:;input9:1;input10:1;input11:16,8;input12:16,8;input13:17;input14:17;input15:2,17;input16:32,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build e5e0647e321ad9374a82 atc --framework=5 --model=../../segments/e5e0647e321ad9374a82.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,1,64;input1:1,1,64;input2:64;input3:64,48;input4:64,48;input5:48,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 36f80e20ebef76b0cf45 atc --framework=5 --model=../../segments/36f80e20ebef76b0cf45.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,1,64;input1:1,1,64;input2:64,31' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 75c321ed6c8dfa24da22 atc --framework=5 --model=../../segments/75c321ed6c8dfa24da22.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,1;input1:;input2:;input3:;input4:;input5:;input6:;input7:;input8:;input9:30,64' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
build 632efaa48732367e9fbf atc --framework=5 --model=../../segments/632efaa48732367e9fbf.onnx --output=model --soc_version=Ascend910B3 --input_format=ND '--input_shape=input0:1,1,64;input1:1,1,64;input2:64,30' --precision_mode_v2=origin --log=error --op_compiler_cache_mode=enable --op_compiler_cache_dir=../kernels --enable_single_stream=true
