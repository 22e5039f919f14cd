"""The moment index stays in sync with the index when videos change or a run is interrupted."""

import pytest
from support import make_sine_wave, write_wav

import medspark
from medspark.core.location import Location
from medspark.workspace.moments_table import load_record
from medspark.workspace.workspace import Workspace

pytestmark = pytest.mark.usefixtures("spark")


def search_paths(workspace, clip):
    return [str(Location.parse(uri)) for uri in medspark.search(workspace, like=clip)["uri"].to_pylist()]


def get_projection_id(workspace, role="current"):
    return load_record(Workspace.open(workspace), role).id


@pytest.fixture
def sine_wave_workspace(tmp_path):
    for frequency_hz in (150, 400, 1000, 2500):
        write_wav(tmp_path / "videos" / f"{frequency_hz}.wav", make_sine_wave(3, frequency_hz))
    medspark.index(tmp_path / "videos", tmp_path / "ws")
    return tmp_path / "videos", tmp_path / "ws", write_wav(tmp_path / "clip.wav", make_sine_wave(3, 1000))


def test_moments_follow_changed_pruned_and_moved_videos(sine_wave_workspace, tmp_path, caplog):
    videos, workspace, clip = sine_wave_workspace
    first_projection_id = get_projection_id(workspace)
    assert search_paths(workspace, clip)[0] == str(videos / "1000.wav")
    (videos / "1000.wav").unlink()
    write_wav(videos / "150.wav", make_sine_wave(4, 1000))
    write_wav(videos / "400.wav", make_sine_wave(3, amplitude=0))
    medspark.index(videos, workspace, force_prune=True)
    assert search_paths(workspace, clip) == [str(videos / "150.wav"), str(videos / "2500.wav")]
    moved_directory = videos.rename(tmp_path / "moved")
    assert medspark.index(moved_directory, workspace, moved_from=videos)["indexed"] == 0
    assert search_paths(workspace, clip) == [str(moved_directory / "150.wav"), str(moved_directory / "2500.wav")]
    assert (get_projection_id(workspace), caplog.messages) == (first_projection_id, [])


def test_refit_keeps_old_moments_and_resumes_when_interrupted(sine_wave_workspace, monkeypatch, caplog):
    videos, workspace, clip = sine_wave_workspace
    first_projection_id, initial_paths = get_projection_id(workspace), search_paths(workspace, clip)
    write_wav(videos / "long.wav", make_sine_wave(20, 5000))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("medspark.indexing.moments.set_current_record", lambda *_: 1 / 0)
        medspark.index(videos, workspace)
    assert search_paths(workspace, clip) == initial_paths
    assert "have no moments yet" in caplog.text

    second_projection_id = get_projection_id(workspace, "next")
    monkeypatch.setattr("medspark.indexing.moments.start_table", lambda *_: pytest.fail("the projection was refitted"))
    medspark.index(videos, workspace)
    assert get_projection_id(workspace) == second_projection_id != first_projection_id
    assert sorted(search_paths(workspace, clip)) == sorted([*initial_paths, str(videos / "long.wav")])
    medspark.compact(workspace, keep_hours=0)
    assert {path.name for path in (workspace / "moments").iterdir()} == {second_projection_id, "current.json"}
    assert len(search_paths(workspace, clip)) == 5
