// Reads PTX text into kernels.
#include <cstring>

#include "ptx.h"

namespace ptx {
namespace {

using Words = std::vector<std::string>;

Words split(const std::string& text, const char* separators) {
  Words words;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != text.npos; at += words.back().size())
    words.push_back(text.substr(at, text.find_first_of(separators, at) - at));
  return words;
}

class KernelReader {
 public:
  explicit KernelReader(Kernel& kernel) : kernel_(kernel) {}

  void read(const std::string& body) {
    for (const std::string& statement : split(body, ";")) {
      // Braces group a vector's registers or open a scope, and neither changes the order of the words.
      Words words = split(statement, " \t\n,{}");
      for (; !words.empty() && words[0].back() == ':'; words.erase(words.begin()))
        labels_[words[0].substr(0, words[0].size() - 1)] = kernel_.code.size();
      if (words.empty()) continue;
      if (words[0] == ".local") kernel_.local_bytes = std::stoi(split(words.back(), "[]").back());
      if (words[0][0] != '.') add(words, statement.find('{') > statement.find(',') && statement.find('{') != npos);
    }
    add({"exit"}, false);
    for (auto& [position, label] : branches_) {
      kernel_.code[position].target = labels_.at(label);
      kernel_.code[labels_.at(label)].is_target = true;
    }
  }

 private:
  static constexpr size_t npos = std::string::npos;

  int number_of(const std::string& word) {
    auto [entry, added] = kernel_.registers.try_emplace(word, kernel_.registers.size());
    int number = entry->second;
    if (!added) return number;
    if (word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1])) {
      kernel_.constants[number] = std::stoull(word.substr(2), nullptr, 16);
    } else if (isdigit(word[0]) || word[0] == '-') {
      kernel_.constants[number] = std::stoull(word, nullptr, 0);
    } else if (word.rfind(kernel_.name + "_param_", 0) == 0) {
      kernel_.constants[number] = sizeof(Bits) * std::stoi(word.substr(word.rfind('_') + 1));
    } else if (word.rfind("__dynamic_shared_memory__", 0) == 0 || word.rfind("__local_depot", 0) == 0) {
      kernel_.constants[number] = 0;
    } else if (word.rfind("__", 0) == 0) {
      throw Fault("the stand-in lacks variables such as " + word);
    }
    return number;
  }

  void add(Words words, bool source_is_vector) {
    Instruction instruction;
    for (const std::string& word : words) instruction.text += word + " ";
    if (words[0][0] == '@') {
      instruction.negated = words[0][1] == '!';
      instruction.guard = number_of(words[0].substr(1 + instruction.negated));
      words.erase(words.begin());
    }
    Words name = split(words[0], ".");
    if (name[0] == "bra") {
      instruction.flow = Flow::branch;
      branches_[kernel_.code.size()] = words[1];
    } else if (name[0] == "bar" || name[0] == "barrier") {
      instruction.flow = Flow::barrier;
    } else if (name[0] == "ret" || name[0] == "exit") {
      instruction.flow = Flow::exit;
    } else {
      for (size_t i = 1; i < words.size(); ++i) {
        if (words[i][0] == '!') throw Fault("the stand-in lacks negated operands: " + instruction.text);
        Words parts = split(words[i], "[+]");
        if (words[i][0] == '[' && parts.size() == 1) parts.push_back("0");
        for (const std::string& part : parts) instruction.operands.push_back(number_of(part));
      }
      if (name[0] == "mov" && instruction.operands.size() > 2) name[0] = source_is_vector ? "pack" : "unpack";
      decode(instruction, name);
    }
    kernel_.code.push_back(instruction);
  }

  Kernel& kernel_;
  std::map<std::string, int> labels_;
  std::map<int, std::string> branches_;
};

}  // namespace

Module parse(const std::string& source) {
  std::string text;
  for (const std::string& line : split(source, "\n")) text += line.substr(0, line.find("//")) + "\n";
  Module module;
  for (size_t at = 0; (at = text.find(".entry ", at)) != text.npos;) {
    size_t open = text.find('(', at), close = text.find(')', open), body = text.find('{', close);
    std::string name = split(text.substr(at, open - at), " ").back();
    Kernel& kernel = module[name];
    kernel.name = name;
    at = body;
    for (int depth = 1; depth;) {
      at = text.find_first_of("{}", at + 1);
      depth += text.at(at) == '{' ? 1 : -1;
    }
    KernelReader(kernel).read(text.substr(body, at - body));
  }
  return module;
}

}  // namespace ptx
