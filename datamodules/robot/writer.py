"""Writes generated episodes as a LeRobot v3.0 dataset, for the sample and the benchmark."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamodules.core.source import offsets_of
from datamodules.episodes.episode import ACTION, STATE
from datamodules.robot.normalization import statistics_of

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


H264 = {"g": "2", "crf": "23", "preset": "veryfast", "threads": "1"}
"""Options for libx264. `g` is the number of frames from one keyframe to the next."""


class Recording(NamedTuple):
    """One episode. `clips` has each camera's pictures by key, as `encode` returns them."""

    task: str
    state: np.ndarray
    action: np.ndarray
    clips: Mapping[str, bytes]


def encode(
    pictures: Sequence[np.ndarray], fps: int, encoder: str = "libx264", options: Mapping[str, str] = H264
) -> bytes:
    """uint8 RGB pictures as the content of an MP4 file."""
    content = io.BytesIO()
    with av.open(content, "w", "mp4") as container:
        stream: Any = container.add_stream(encoder, rate=fps, options=dict(options))
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *pictures[0].shape[:2], "yuv420p"
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return content.getvalue()


def _join_clips(file: Path, clips: Sequence[bytes], starts: Sequence[int], fps: int) -> dict[str, Any]:
    """Writes clips end to end without encoding them again, and returns the camera's entry in `features`."""
    with av.open(file, "w") as joined:
        for clip, start in zip(clips, starts, strict=True):
            with av.open(io.BytesIO(clip), "r") as container:
                source: Any = container.streams.video[0]
                if not joined.streams:
                    stream = joined.add_stream_from_template(source, opaque=True)
                    shape = [source.codec_context.height, source.codec_context.width, 3]
                shift = round(start / source.time_base / fps)
                for packet in container.demux(source):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        joined.mux(packet)
    return {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"], "info": {}}


def _new_file(folder: Path, template: str, camera: str = "") -> Path:
    file = folder / template.format(chunk_index=0, file_index=0, video_key=camera)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _columns_of(recordings: Sequence[Recording], tasks: list[str], fps: int) -> dict[str, np.ndarray]:
    lengths = [len(recording.action) for recording in recordings]
    frames = np.concatenate([np.arange(length) for length in lengths])
    return {
        STATE: np.concatenate([recording.state for recording in recordings], dtype=np.float32),
        ACTION: np.concatenate([recording.action for recording in recordings], dtype=np.float32),
        "timestamp": (frames / fps).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.repeat(np.arange(len(recordings)), lengths),
        "index": np.arange(len(frames)),
        "task_index": np.repeat([tasks.index(recording.task) for recording in recordings], lengths),
    }


def write_dataset(folder: Path, recordings: Sequence[Recording], names: Sequence[str], fps: int) -> None:
    """Writes one data file, and one video for each camera. `names` are the dimensions of state and action."""
    tasks = list(dict.fromkeys(recording.task for recording in recordings))
    columns, edges = _columns_of(recordings, tasks, fps), offsets_of([len(x.action) for x in recordings])
    starts, stops, total = edges[:-1], edges[1:], int(edges[-1])
    episodes = {
        "episode_index": np.arange(len(recordings)),
        "tasks": [[recording.task] for recording in recordings],
        "length": stops - starts,
        "dataset_from_index": starts,
        "dataset_to_index": stops,
    }
    cameras = {}
    for key in recordings[0].clips:
        clips = [recording.clips[key] for recording in recordings]
        cameras[key] = _join_clips(_new_file(folder, VIDEO_PATH, key), clips, starts.tolist(), fps)
        episodes |= {f"videos/{key}/from_timestamp": starts / fps, f"videos/{key}/to_timestamp": stops / fps}
    for place in ("data", "meta/episodes", *(f"videos/{key}" for key in cameras)):
        episodes |= {f"{place}/{part}_index": np.zeros_like(starts) for part in ("chunk", "file")}
    vectors = {key: pa.FixedSizeListArray.from_arrays(columns[key].ravel(), len(names)) for key in (STATE, ACTION)}
    pq.write_table(pa.table(columns | vectors), _new_file(folder, DATA_PATH))
    pq.write_table(pa.table(episodes), _new_file(folder, DATA_PATH.replace("data", "meta/episodes")))
    _write_tasks(folder / "meta/tasks.parquet", tasks)
    features = {
        key: {"dtype": x.dtype.name, "shape": list(x.shape[1:] or [1]), "names": list(names) if x.ndim > 1 else None}
        for key, x in columns.items()
    }
    info = {
        "codebase_version": "v3.0",
        "robot_type": "generated",
        "fps": fps,
        "total_episodes": len(recordings),
        "total_frames": total,
        "total_tasks": len(tasks),
        "chunks_size": 1000,
        "splits": {"train": f"0:{len(recordings)}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if cameras else None,
        "features": cameras | features,
    }
    stats = {key: statistics_of(columns[key], np.arange(total)) | {"count": [total]} for key in (STATE, ACTION)}
    (folder / "meta/info.json").write_text(json.dumps(info, indent=2))
    (folder / "meta/stats.json").write_text(json.dumps(stats, indent=2))


def _write_tasks(file: Path, tasks: list[str]) -> None:
    """LeRobot reads this with pandas, and expects the text to be the index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": numpy_kind, "metadata": None}
        for name, kind, numpy_kind in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    layout = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    pq.write_table(
        pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(layout)}), file
    )
