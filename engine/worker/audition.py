"""What a standby loader checks of new weights before it loads them, while the old ones are still served."""

from collections.abc import Callable

from tokenizers import Tokenizer

from creche.engine.errors import StartupError, first_line
from creche.engine.machine.resources import available_memory_bytes
from creche.engine.machine.sizing import GIB, RESERVE_BYTES, Sizing
from creche.engine.models.checkpoints.identity import Identity, files_of, unchanged
from creche.engine.models.checkpoints.weights import check_finite
from creche.engine.worker.messages import Audition
from creche.engine.worker.model import open_weights, read_decoder
from creche.kernels.ops import Matrix, Weight
from creche.kernels.reference import ReferenceOps


class _Forgetful(ReferenceOps):
    """Keeps no matrix, so that assembling a decoder with it only checks the checkpoint."""

    def pack(self, weight: Weight, bias: object = None) -> Matrix:
        return Matrix(self.empty((0,), self.operand_dtype), 0, 0)


def audit(audition: Audition, between_tensors: Callable[[], object]) -> Identity:
    """On a CPU, loading the weights next checks their names and shapes. A GPU has no room for that yet."""
    assignment = audition.assignment
    with unchanged(files_of(assignment.config, assignment.files), None) as identity:
        weights, sizing = open_weights(assignment)
        if not assignment.gpu:
            _check_room(sizing)
        if assignment.rank == 0:  # the others have the same files, or their checksums will show it
            if assignment.vocabulary and audition.tokenizer_json is not None:
                _check_vocabulary(audition.tokenizer_json, assignment.vocabulary.tokenizer_json)
            check_finite(assignment.files, sizing.dtype, between_tensors)
        if assignment.gpu:
            read_decoder(sizing, weights, _Forgetful(), 1, between_tensors)
    return identity


def _check_room(sizing: Sizing) -> None:
    needed, available = sizing.num_neighbours * sizing.weight_bytes + RESERVE_BYTES, available_memory_bytes()
    if needed > available:
        raise StartupError(
            f"not enough memory for a second copy of the weights: it takes {needed / GIB:.2f} GiB, and "
            f"{available / GIB:.2f} is available; free some, or restart creche on the new weights"
        )


def _check_vocabulary(new_json: bytes, old_json: bytes) -> None:
    if new_json == old_json:
        return
    try:
        new, old = (Tokenizer.from_str(data.decode("utf-8-sig")).get_vocab() for data in (new_json, old_json))
    except Exception as error:  # tokenizers raises nothing more exact
        raise StartupError(f"its tokenizer is damaged ({first_line(error)}): save it again") from error
    if differing := new.items() ^ old.items():
        token, token_id = min(differing, key=lambda item: (item[1], item[0]))
        raise StartupError(
            f"its tokenizer has another vocabulary (only one of the two has {token!r} as token {token_id}), "
            "and an update takes only the weights: restart creche to serve it"
        )
