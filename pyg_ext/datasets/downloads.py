"""Finding a data set's files, and downloading those that are missing."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from pyg_ext.datasets.files import DatasetError, cache_folder, create_once

TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


def locate(root: Path, folder: str, names: Sequence[str], url: str, check: Callable[[Path], object]) -> list[Path]:
    """The paths of the files `names` in `root/folder`, downloading the missing ones from `url`.

    Where that folder can't be written, downloads go to the user's cache folder. A download is kept only
    if `check` raises no `DatasetError` for it, so a proxy's error page never passes for data.
    """
    home = root / folder
    missing = [name for name in names if not (home / name).is_file()]
    if not missing:
        return [home / name for name in names]

    try:
        destination = home if make_writable(home) else cache_folder() / "datasets" / folder
        for name in missing:
            create_once(destination / name, partial(_download, url, destination, check))
    except (OSError, HTTPException, DatasetError) as error:
        if isinstance(error, HTTPError):
            error.close()  # It is also the open response.
        needed = ", ".join(name for name in missing if not (home / name).is_file())
        raise DatasetError(f"The download failed ({error}). Put {needed} from {url} in {home}") from error
    return [(destination if name in missing else home) / name for name in names]


def make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _download(url: str, destination: Path, check: Callable[[Path], object], staged: Path) -> None:
    log.info("Downloading %s/%s to %s", url, staged.name, destination)
    with urlopen(f"{url}/{staged.name}", timeout=TIMEOUT_SECONDS) as response, staged.open("wb") as file:
        shutil.copyfileobj(response, file)
        # Reading in blocks does not notice a connection that closes early.
        if file.tell() < int(response.headers.get("Content-Length", 0)):
            raise ConnectionError(f"{staged.name} ended after {file.tell()} bytes")
    try:
        check(staged)
    except DatasetError as error:
        raise DatasetError(f"the server sent something other than {staged.name}") from error
