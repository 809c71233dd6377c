import shutil

from support import peer_id
from swarmpulse.schemas.stored import ChainState, CheckpointInfo
from swarmpulse.swarm.runtime.files import load_stored
from swarmpulse.swarm.sync.kept_models import KEPT, KeptModels, step_of


def test_the_links_never_move_back_and_the_furthest_copy_outlasts_pruning(tmp_path):
    models = KeptModels(tmp_path)
    for step in [10, 90, *range(1, 8)]:
        with models.draft() as draft:
            models.install(draft, CheckpointInfo(run_id="run", step=step, fingerprint=""), final=step == 7)
    assert [step_of((models.folder / link).resolve(strict=True)) for link in ("latest", "final")] == [90, 90]
    assert sorted(map(step_of, models.folder.glob("step-*"))) == [7, 10, 90][-KEPT:]


def test_going_back_drops_later_models_also_in_a_folder_that_was_copied_without_its_links(tmp_path):
    (tmp_path / "run").mkdir()
    models = KeptModels(tmp_path / "run")
    with models.draft() as draft:
        models.install_best(draft, CheckpointInfo(run_id="run", step=5, fingerprint=""))
    with models.draft() as draft:
        models.install(draft, CheckpointInfo(run_id="run", step=10, fingerprint=""), final=True)
    copied = KeptModels(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    for each in models, copied:
        each.undo_after(5)
        assert [(each.folder / name).exists() for name in ("best", "final", "undone")] == [True, False, True]
        each.undo_after(4)
        assert not (each.folder / "best").exists()


def test_the_state_beside_a_checkpoint_opens_with_many_contributors(tmp_path):
    state = ChainState(rollback=0, credit={peer_id(number): 10**6 for number in range(20_000)}, returned=())
    assert (tmp_path / "chain.json").write_text(state.model_dump_json()) > 2**20
    assert load_stored(tmp_path / "chain.json", ChainState) == state
