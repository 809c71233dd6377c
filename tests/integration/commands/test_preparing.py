"""`init` and `plan`, and the same checks when a coordinator starts."""

from support.hub import serve_hub


def test_a_misspelt_model_starts_no_run(machine, tmp_path):
    (tmp_path / "run.toml").write_text('[task]\nmodel.name = "org/misspelt"\n')
    with serve_hub({}) as endpoint:
        coordinator = machine.coordinator("--config", "run.toml", HF_ENDPOINT=endpoint)
        assert coordinator.wait() == 2 and "Cannot fetch org/misspelt" in coordinator.err
    assert not (tmp_path / "run").exists()
