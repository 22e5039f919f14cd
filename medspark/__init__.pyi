from .core.errors import MedsparkError as MedsparkError
from .core.errors import TooManyFailuresError as TooManyFailuresError
from .core.errors import UserError as UserError
from .demonstration import demo as demo
from .exporting.export import export as export
from .indexing.compact import compact as compact
from .indexing.index import index as index
from .inspection import index_table as index_table
from .inspection import metrics_table as metrics_table
from .inspection import scores_table as scores_table
from .inspection import settings as settings
from .inspection import status as status
from .inspection import videos as videos
from .pipeline import run as run
from .retrieval.detect import detect as detect
from .retrieval.search import search as search
from .scoring.model_file import load_model as load_model
from .scoring.model_file import save_model as save_model
from .scoring.score import score as score
from .training.train import build_codebook as build_codebook
from .training.train import evaluate as evaluate
from .training.train import fit_events as fit_events
from .training.train import train as train
from .training.train import train_dnn as train_dnn
from .training.train import train_sdae as train_sdae

__version__: str
