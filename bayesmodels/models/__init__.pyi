from .conjugate import beta_binomial as beta_binomial
from .conjugate import dirichlet_multinomial as dirichlet_multinomial
from .conjugate import gamma_poisson as gamma_poisson
from .conjugate import normal_gamma as normal_gamma
from .conjugate import normal_normal as normal_normal
from .learning import rescorla_wagner as rescorla_wagner
from .learning import simulate_bandit as simulate_bandit
from .learning import win_stay_lose_shift as win_stay_lose_shift
