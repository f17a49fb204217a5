from minitrain.course.harness.requirements import missing


def test_a_requirement_must_import_and_be_new_enough():
    assert missing("numpy>=2.0\npillow>=10\nml_dtypes>=0.5\n") == []
    assert missing("numpy>=99.1\nno-such-package>=1\n") == ["numpy>=99.1", "no-such-package"]
