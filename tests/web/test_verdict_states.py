"""Stateful property test: a model trains on exactly the verdicts that the page shows, on the reviewed audio."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from judged_workspace import ReviewHarness

from medspark.workspace.label_edits import delete_video_labels

NAMES = [f"{day}/cam{index}.wav" for day in ("day1", "day2") for index in range(2)]
AUDIO_IDS = range(6)
SEARCH_INDICES = st.sampled_from(range(3))
SPANS = st.sampled_from([(0, 2), (0, 1), (1, 2)])


class VerdictMachine(RuleBasedStateMachine):
    """The reference model is `verdicts`: a list of (search_index, audio_id, span, answer), oldest first."""

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp()).resolve()
        self.harness = ReviewHarness(self.directory, {name: audio_id for audio_id, name in enumerate(NAMES)})
        self.events = ["dog", "bark", "bell"]
        self.keys = list(map(self.harness.open_search, self.events))
        self.verdicts, self.trained_searches = [], set()
        self.last_names = {}
        for search_index, name in enumerate(NAMES[:3]):
            self._save_verdict(search_index, name, (0, 2), "yes")

    def teardown(self):
        shutil.rmtree(self.directory)

    def _get_expected(self, event):
        """Return the latest verdict on each span of the indexed audio, as (name, span, answer)."""
        names, latest = {audio_id: name for name, audio_id in self.harness.audio_ids.items()}, {}
        for search_index, audio_id, span, answer in self.verdicts:
            if self.events[search_index] == event and audio_id in names:
                latest.pop((audio_id, span), None)
                latest[audio_id, span] = names[audio_id], span, answer
        return list(latest.values())

    def _get_shown(self, search_index):
        rows = self.harness.call_api("GET", f"reviews/{self.keys[search_index]}")["verdicts"]
        return [(self.harness.get_name(row["id"]), (row["start_s"], row["end_s"]), row["verdict"]) for row in rows]

    def _save_verdict(self, search_index, name, span, answer):
        self.harness.save_verdict(self.keys[search_index], name, answer, span)
        audio_id, event = self.harness.audio_ids[name], self.events[search_index]
        self.verdicts = [row for row in self.verdicts if (self.events[row[0]], *row[1:3]) != (event, audio_id, span)]
        self.verdicts += [(search_index, audio_id, span, answer)] if answer else []

    def _draw_name(self, data):
        return data.draw(st.sampled_from(sorted(self.harness.audio_ids)))

    @rule(data=st.data(), search_index=SEARCH_INDICES, span=SPANS, answer=st.sampled_from(["yes", "no"]))
    def save_verdict(self, data, search_index, span, answer):
        self._save_verdict(search_index, self._draw_name(data), span, answer)

    @rule(search_index=SEARCH_INDICES)
    def undo_verdict(self, search_index):
        for name, span, _ in self._get_shown(search_index)[-1:]:
            self._save_verdict(search_index, name, span, None)

    @rule(search_index=SEARCH_INDICES, event=st.sampled_from(["dog", "bell", "hound"]))
    def rename_event(self, search_index, event):
        response = self.harness.client.put(f"/token/api/reviews/{self.keys[search_index]}/name", json={"name": event})
        if response.status_code == 200:
            self.events[search_index] = event
        else:
            assert search_index in self.trained_searches, response.text

    @rule(data=st.data(), name=st.sampled_from(NAMES))
    def replace_audio(self, data, name):
        """Write audio that no other file has. It may be the file's own, or audio that was pruned."""
        used_audio_ids = {audio_id for other, audio_id in self.harness.audio_ids.items() if other != name}
        self.harness.index_videos(
            {name: data.draw(st.sampled_from([audio_id for audio_id in AUDIO_IDS if audio_id not in used_audio_ids]))}
        )

    @rule(new_names=st.permutations(NAMES))
    def move_videos(self, new_names):
        self.harness.move_videos(dict(zip(NAMES, new_names, strict=True)))

    @rule()
    def move_workspace(self):
        self.harness.move_workspace(f"{self.harness.root.name}x")

    @precondition(lambda self: len(self.harness.audio_ids) > 1)
    @rule(data=st.data())
    def prune_videos(self, data):
        self.harness.prune_videos(self._draw_name(data))

    @precondition(lambda self: len(self.harness.audio_ids) > 1)
    @rule(data=st.data())
    def delete_video(self, data):
        """This also removes the inactive verdicts on audio that last had the video's name."""
        name = self._draw_name(data)
        delete_video_labels(self.harness.workspace, [self.harness.get_id(name)])
        self.verdicts = [row for row in self.verdicts if self.last_names[row[1]] != name]
        self.harness.prune_videos(name)

    @rule(search_index=SEARCH_INDICES)
    def train_model(self, search_index):
        event = self.events[search_index]
        if not self._get_expected(event):
            return
        search_indices = {row[0] for row in self.verdicts if self.events[row[0]] == event}
        expected_events = {event, *(self.events[other] for other in self.trained_searches)}
        self.harness.train_model(*(self.harness.get_file(self.keys[other]) for other in sorted(search_indices)))
        trained = {}
        for label, video in zip(self.harness.labels, self.harness.matched_videos, strict=True):
            if video:
                answer = "yes" if label.relation == "is" else "no"
                trained.setdefault(label.event, []).append((self.harness.get_name(video["id"]), label.span, answer))
        assert trained == {name: shown for name in expected_events if (shown := self._get_expected(name))}
        self.trained_searches = {self.keys.index(label.review_key) for label in self.harness.labels}

    @invariant()
    def check_shown_verdicts(self):
        self.last_names |= {audio_id: name for name, audio_id in self.harness.audio_ids.items()}
        for event, search_index in dict(zip(self.events, range(3), strict=True)).items():
            assert self._get_shown(search_index) == self._get_expected(event)


TestVerdictMachine = VerdictMachine.TestCase
TestVerdictMachine.settings = settings(max_examples=8, stateful_step_count=20)
