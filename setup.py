"""Package metadata lives in pyproject.toml."""

from pathlib import Path

from setuptools import Distribution, setup


class WithNativeCore(Distribution):
    """After `eager-iree build`, a wheel carries the native core, and so is for this platform and Python alone."""

    def has_ext_modules(self):
        return any(Path(__file__).parent.glob("eager_iree/native/*.so"))


setup(distclass=WithNativeCore)
