"""Progress bars: on a terminal only, and only for work that takes long enough to need one."""

from typing import NoReturn

from tqdm.auto import tqdm


def progress(label: str, total: int, unit_scale: bool = False) -> "tqdm[NoReturn]":
    return tqdm(desc=label, total=total, unit_scale=unit_scale, leave=False, delay=0.5, disable=None)
