"""Builds the one compiled part. If that fails, as it does without a C compiler, specc installs and runs without it."""

from setuptools import Extension, setup

FOLDER = "specc/runtime/backends/shared"

native = Extension(
    "specc.runtime.backends.shared._native",
    [f"{FOLDER}/_native.c"],
    depends=[f"{FOLDER}/channel.h", f"{FOLDER}/ort_api.h"],
    extra_compile_args=["-std=c11", "-O3"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
