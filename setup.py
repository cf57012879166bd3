"""Puts the start-up hook into site-packages, which pyproject.toml alone cannot express.

Python 3.15 runs nnunet_ext.start and then ignores the import line of nnunet_ext.pth, which 3.14 runs.
"""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable build throws build_lib away; its install_lib is the root of the wheel.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for name in ("nnunet_ext.pth", "nnunet_ext.start"):
            self.copy_file(name, str(Path(root, name)))


setup(cmdclass={"build_py": BuildWithHook})
