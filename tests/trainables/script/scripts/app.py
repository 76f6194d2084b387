import logging

import gate
import hydra


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    weight = config.model.start
    for epoch in range(1, 5):
        gate.begin(epoch)
        weight -= config.model.lr * 2 * weight
        logging.info("val loss: %.8f", weight**2)


main()
