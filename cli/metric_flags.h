#pragma once

#include "cli/command.h"
#include "eval/metrics.h"
#include "eval/programs.h"

// The flags that `dlm score` and `dlm eval` share.
namespace dlm {

inline const std::vector<std::string> kMetricFlags{"--bleu", "--bleu-tokenizer", "--rouge-stem"};
inline const std::vector<std::string> kProgramFlags{"--verdicts", "--python", "--program-seconds",
                                                    "--program-memory", "--allow-unconfined"};

inline void declare_metric_flags(Flags& flags, MetricOptions& options) {
  flags.add("--bleu", options.bleu,
            "BLEU's protocol: words (sacrebleu's, the default), paradetox (over characters) or tokens");
  flags.add("--bleu-tokenizer", options.bleu_tokenizer,
            "The tokenizer of --bleu tokens (multilingual BERT's)");
  flags.add("--rouge-stem", options.rouge_stem, "Stem words before ROUGE compares them");
}

struct ProgramOptions {
  SandboxOptions sandbox;
  std::optional<std::string> verdicts_path;
};

inline void declare_program_flags(Flags& flags, ProgramOptions& options) {
  flags.add("--verdicts", options.verdicts_path,
            "Write each program and its verdict to this file, as JSON lines");
  flags.add("--python", options.sandbox.python, "The interpreter that runs programs (python3)");
  flags.add("--program-seconds", options.sandbox.seconds, "Processor time for each program (5)");
  flags.add_count("--program-memory", options.sandbox.mebibytes, 64, 1 << 20,
                  "MiB of memory for each program (512)");
  flags.add("--allow-unconfined", options.sandbox.allow_unconfined,
            "Run programs even where they cannot be kept from your files and network");
}

}  // namespace dlm
