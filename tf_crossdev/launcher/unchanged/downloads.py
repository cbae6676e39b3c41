"""Has one worker download and unpack each file of `keras.utils.get_file`, and the others wait."""

import fcntl
import json
import os
from collections.abc import Callable
from typing import Any

from tf_crossdev._util import log

KERAS_MODULE = "keras.src.utils.file_utils"  # Others take the function from it as they load.


def once_for(job: str, folder: Callable[[], str]) -> Callable[..., Any]:
    """Returns a wrapper, as wrapt takes it. A locked file in `folder()` lists the job's results.

    Keras would unpack an archive again, over the files that another worker is reading.
    """

    def get_file(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            os.makedirs(folder(), exist_ok=True)
            file = open(os.path.join(folder(), "tf_crossdev_downloads"), "a+")  # noqa: SIM115
        except OSError as error:
            log.warning(f"the workers cannot take turns at downloading a file: {error}")
            return original(*args, **kwargs)
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            done = [x for x in map(json.loads, file) if x[0] == job]
            call = repr((args, kwargs))
            for _, earlier, path in done:
                if earlier == call and os.path.exists(path):
                    return path
            path = original(*args, **kwargs)
            file.truncate(0)
            file.writelines(json.dumps(x) + "\n" for x in [*done, [job, call, path]])
            return path

    return get_file
