from orchestrator.usercode.bundle import gather


def test_a_stored_run_gets_no_module_from_the_working_directory(tmp_path, monkeypatch):
    project, download = tmp_path / "project", tmp_path / "download"
    for folder, name in ((project, "mine"), (download, "optional"), (download, "installed")):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text("def f():\n    import optional\n")
    targets = ["mine.f", "installed.f"]
    saved = gather(targets, [project], str(project))
    monkeypatch.chdir(download)
    assert set(gather(targets, [], str(project), [saved]).modules) == {"mine"}
    assert set(gather(["optional.f"], [], str(download)).modules) == {"optional"}
