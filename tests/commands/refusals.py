def assert_refused(result, message, code=2):
    errors = [line for line in result.err.splitlines() if "error:" in line]
    assert (result.code, result.out, len(errors)) == (code, "", 1), result.err
    assert message in errors[0]
    assert "Traceback" not in result.err
