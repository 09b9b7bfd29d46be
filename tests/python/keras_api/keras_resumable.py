"""A run that backs itself up. As a program, it is killed at its fifth step."""

import os
import signal

import keras
import numpy as np

import embtier
from embtier.keras import EmbeddingBag


def run(name, last_step=None):
    with embtier.open(name, dram="1MiB") as store:
        table = store.create_table("t", 4, embtier.Adam(lr=0.1), exist_ok=True)
        versioned = store.create_table("v", 4, embtier.Adam(lr=0.1), exist_ok=True)

        def after_batch(batch, logs):
            if table.step == last_step:
                store.commit()  # So the log is ahead of the backup.
                os.kill(os.getpid(), signal.SIGKILL)

        ids = np.arange(72).reshape(24, 3) % 31 << 50
        given = keras.Input((3,), dtype="int64")
        rows = EmbeddingBag(table)(given) + EmbeddingBag(versioned, save_rows=False)(given)
        model = keras.Model(given, keras.layers.Dense(1, kernel_initializer="ones")(rows))
        model.compile("adam", "mse")
        callbacks = [
            keras.callbacks.BackupAndRestore(f"{name}-backup"),
            keras.callbacks.LambdaCallback(on_train_batch_end=after_batch),
        ]
        fit = model.fit(ids, np.arange(24), 8, 3, 0, callbacks, shuffle=False)
        records = [each.export(state=True)[1].tobytes() for each in (table, versioned)]
        return len(fit.epoch), records, list(store.versions), model(ids).numpy().tolist()


if __name__ == "__main__":
    run("killed", 5)
