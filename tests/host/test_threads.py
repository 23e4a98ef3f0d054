from surefoot.host.threads import in_daemon_thread


def test_a_panic_reaches_the_caller():
    class Panic(BaseException):
        pass

    def work():
        raise Panic

    assert isinstance(in_daemon_thread(work).exception(timeout=10), Panic)
