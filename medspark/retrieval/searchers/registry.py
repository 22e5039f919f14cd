"""The registry of searchers, and the choice of one for a query."""

from collections.abc import Sequence

from medspark.config import load_settings
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.core.option_names import format_option
from medspark.retrieval.searchers import clip, event, sound
from medspark.retrieval.searchers.protocol import Query, QueryModifier, Searcher, SearcherSpec
from medspark.workspace.workspace import Workspace

SEARCHERS: dict[str, SearcherSpec] = {spec.keyword: spec for spec in (sound.SPEC, clip.SPEC, event.SPEC)}
"""By the keyword of `search` that selects the searcher."""


def open_searcher(workspace: PathLike, query: Query) -> Searcher:
    """Return the searcher for `query`. Raise `UserError` unless exactly one kind of query accepts its keywords."""
    specs = [spec for spec in SEARCHERS.values() if spec.is_requested(query)]
    if len(specs) != 1:
        query_options = [format_option(spec.keyword, spec.metavar) for spec in SEARCHERS.values()]
        raise UserError(f"Specify exactly one of {_join_names(query_options)}.")
    _validate_modifiers(specs[0], query)
    settings = load_settings(query.options)
    return specs[0].open_searcher(Workspace.open(workspace, settings.features), query, settings)


def _validate_modifiers(spec: SearcherSpec, query: Query) -> None:
    def require_modifier(modifier: QueryModifier, keywords: Sequence[str], reason: str = "") -> None:
        if modifier not in spec.modifiers:
            rejected = _join_names([format_option(keyword) for keyword in keywords])
            accepted = [format_option(other.keyword) for other in SEARCHERS.values() if modifier in other.modifiers]
            raise UserError(f"{rejected} can be used only with {_join_names(accepted)}{reason}.")

    if query.start_s is not None or query.end_s is not None:
        require_modifier("span", ["start_s", "end_s"])
    if query.model or query.options.get("detectors"):
        require_modifier("model", ["model", "detectors"], ", since the other queries use no trained model")
    if query.name is not None:
        require_modifier("name", ["name"], ", since a trained event has a fixed name")


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
