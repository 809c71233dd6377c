from swarmpulse.swarm.sync.wishes import Wishes


def test_a_frameworks_default_does_not_weaken_the_scripts_own_value():
    wishes = Wishes()
    wishes.add({"learning_rate": 0.01})
    wishes.add({"learning_rate": 5e-5, "weight_decay": 0.0}, defaults={"learning_rate", "weight_decay"})
    message = wishes.message(wishes.values)
    assert (message.learning_rate, message.defaults) == (0.01, ["weight_decay"])
