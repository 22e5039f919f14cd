"""Write models with specified results, without Spark or training."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from medspark.core.hashing import compute_digest
from medspark.workspace import models
from medspark.workspace.change_log import record_changes
from medspark.workspace.safetensors_io import save_state
from medspark.workspace.workspace import Workspace


def publish_results(path, scores, videos=None):
    """Serve a new model with `scores[event][video_id]`. Each score has one occurrence, from 1 s to 2 s.

    `videos` has the `uri` and the `revision` of each id that has a real file. Returns the model.
    """
    workspace, events = Workspace.open(path, create=True), list(scores)
    ranking = {"weights": {"linear": 1.0}, "biases": [0.0] * len(events), "thresholds": [0.5] * len(events)}
    fit = f"linear-{compute_digest(scores)}"
    model = models.ModelRecord(events, {"linear": fit}, {"linear": {}}, None, 0.1, {"linear": ranking})
    save_state(models.get_fit_path(workspace, fit), {"learned": np.ones(len(events), bool)})
    models.save_model(workspace, model, models.LabelledVideoIds([], {}, [], 0))
    rows = []
    for video_id in scores[events[0]]:
        row = {"id": video_id, "uri": f"file:///videos/{video_id}.mp4", "revision": "1:1", "run": "test"}
        row |= {"scored_at": datetime.now(UTC), **(videos or {}).get(video_id, {})}
        for index, event in enumerate(events):
            score = scores[event][video_id]
            row |= {f"linear_{index}": score, f"start_s_{index}": 1, f"end_s_{index}": 2}
            row[f"occurrences_{index}"] = [{"score": score, "start_s": 1, "end_s": 2}]
        rows.append(row)
    for table in (models.open_occurrences_table(workspace, model), models.open_scores_table(workspace, model)):
        content = pa.Table.from_pylist(rows, table.schema)
        record_changes(table, 1, new_ids=content["id"])
        table.commit_files(table.load_snapshot(create=True), table.write([content]), [], has_new_rows=True)
    models.set_current_model(workspace, model)
    models.set_served_model(workspace, model, workspace.index.load_snapshot().version)
    return model
