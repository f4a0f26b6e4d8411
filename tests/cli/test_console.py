from fedtemper import console


def test_eta_estimator_weights_unequal_steps(monkeypatch):
    clock = iter([0, 10, 30])
    monkeypatch.setattr(console.time, "monotonic", lambda: next(clock))
    forecast = console.EtaEstimator(total=4, done=0, efforts=[1, 2, 3, 4])
    left = [forecast.advance(1).seconds, forecast.advance(1).seconds]
    monkeypatch.undo()
    assert left == [90, 70]
