"""The release, and the platforms that it runs on. On any other, a later import would fail without saying why."""

import platform
import sys

__version__ = "0.1.0"

_ADVICE = {"win32": " On Windows, use WSL 2.", "darwin": " On macOS, use a Linux container."}

if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
    raise ImportError(
        f"eager_iree runs on Linux, on x86-64 and AArch64, and this is {sys.platform} on {platform.machine()}."
        + _ADVICE.get(sys.platform, "")
    )
