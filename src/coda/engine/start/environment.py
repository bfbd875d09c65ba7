"""The environment that vLLM needs when nobody has activated its virtual environment."""

import os
import sysconfig


def put_scripts_on_path() -> None:
    """Append this Python's folder of programs to `PATH`, for this process and its children.

    vLLM installs `ninja` there, and turns FlashInfer off unless it finds `ninja` on the `PATH`.
    """
    folders, scripts = os.get_exec_path(), sysconfig.get_path("scripts")
    if scripts not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])
